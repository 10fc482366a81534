"""From a file or a frame to the rows that a model learns."""
