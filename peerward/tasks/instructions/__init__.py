"""The task `instruct`, and what else runs a causal language model."""
