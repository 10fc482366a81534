"""Time series: their dates, their windows, and the models that follow them."""
