"""Rules that are a formula over the states, with one family in each file."""
