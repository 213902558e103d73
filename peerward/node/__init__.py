"""One node: a state machine, and what drives and stores it."""
