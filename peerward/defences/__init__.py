"""Rules that mix a node's state with its neighbours'."""
