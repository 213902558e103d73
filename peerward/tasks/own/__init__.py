"""A user's own model, data and loss."""
