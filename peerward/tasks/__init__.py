"""Models, data and how each is trained and probed."""
