"""`peerward.join`: makes a peer of a model that a user's own loop trains."""
