"""The models, their settings, and what each makes of its rows."""
