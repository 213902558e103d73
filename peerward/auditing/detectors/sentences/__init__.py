"""The sentence detector."""
