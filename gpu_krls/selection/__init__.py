"""Cross-validation of many settings at once."""
