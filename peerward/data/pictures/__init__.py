"""Finds pictures in folders, and decodes them."""
