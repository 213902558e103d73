"""A node's side of the rounds: counting them, sending, waiting, mixing and checkpointing."""
