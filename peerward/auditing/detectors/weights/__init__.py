"""The weight detector."""
