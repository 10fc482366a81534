"""Learn settings from the data, for tables and series."""
