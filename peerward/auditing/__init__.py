"""Compares suspect models with a reference on some data. It knows nothing of mixing."""
