"""Finds what a user's object holds, such as a loader's generators or a wrapper's optimiser."""

from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch

# A generator may sit as deep as loader.dataset.dataset.transform.transforms[0].rng.
_DEPTH = 6
# A longer list holds the data itself, and is not searched.
_LONGEST = 64


def reachable(*holders: object) -> Iterator[Any]:
    """The objects, their attributes and theirs, each once and always in the same order."""
    level, seen = list(holders), set[int]()
    for _ in range(_DEPTH):
        below: list[Any] = []
        for item in level:
            if id(item) in seen or isinstance(item, torch.Tensor | type | ModuleType):
                continue
            seen.add(id(item))
            yield item
            if isinstance(item, list | tuple):
                below += item if len(item) <= _LONGEST else []
            else:
                # A loader's live iterator refers to the same objects, and comes and goes.
                below += [v for k, v in getattr(item, "__dict__", {}).items() if k != "_iterator"]
        level = below


def is_dtensor(value: object) -> bool:
    """It is told by its name, since its module is slow to import."""
    return type(value).__name__ == "DTensor"


def optimisers_in(*holders: object) -> list[torch.optim.Optimizer]:
    return [item for item in reachable(*holders) if isinstance(item, torch.optim.Optimizer)]


def parameters_of(optimiser: Any) -> list[torch.Tensor]:
    return [parameter for group in optimiser.param_groups for parameter in group["params"]]
