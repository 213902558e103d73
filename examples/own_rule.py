"""A rule of your own: a function from a matrix of states, one a row, to one state."""

import torch


def nearest_half(states: torch.Tensor, keep: float = 0.5) -> torch.Tensor:
    """The mean of the states nearest to the median. `keep` is a key under `defence`."""
    distances = (states - states.median(dim=0).values).norm(dim=1)
    return states[distances.argsort()[: max(1, round(keep * len(states)))]].mean(dim=0)
