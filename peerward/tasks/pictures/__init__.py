"""The tasks on pictures."""
