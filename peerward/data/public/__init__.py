"""Public data sets: their homes, their download, and the cache that tasks read them from."""
