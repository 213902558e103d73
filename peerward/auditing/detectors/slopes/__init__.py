"""The slope detector."""
