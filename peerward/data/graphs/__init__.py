"""Reads a user's graph."""
