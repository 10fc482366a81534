"""The stages between a table and its training, each for all segments at once."""
