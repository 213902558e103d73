"""The word detector."""
