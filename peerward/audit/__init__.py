"""Tests that a node runs on a neighbour's model with its own data."""
