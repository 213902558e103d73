"""Reads a table in any format, and tells what its columns hold."""
