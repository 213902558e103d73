"""Experiments: the trainer, attacks, graphs, partitions, the simulator and sweeps."""
