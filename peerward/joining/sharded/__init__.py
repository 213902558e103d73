"""A model that `fully_shard` (FSDP2) has spread over the ranks of one site."""
