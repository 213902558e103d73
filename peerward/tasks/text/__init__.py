"""The tasks that classify texts."""
