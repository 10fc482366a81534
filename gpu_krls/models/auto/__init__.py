"""The recipe behind AutoForecaster. Most steps take many series at once, a row each."""
