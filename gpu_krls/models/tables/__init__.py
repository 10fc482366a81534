"""From the rows of a table to what a KRLS learns, in which order and with which settings."""
