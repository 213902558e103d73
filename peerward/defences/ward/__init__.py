"""The default defence, which tests each neighbour's model on the node's own data."""
