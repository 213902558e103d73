"""The global random generators of Python, NumPy and torch, and those that a data loader holds."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from peerward.core.attributes import reachable

Generator = torch.Generator | np.random.Generator | np.random.RandomState | random.Random


def state_of(source: Any) -> Any:
    if isinstance(source, np.random.Generator):
        return source.bit_generator.state
    return source.getstate() if hasattr(source, "getstate") else source.get_state()


def set_state(source: Any, state: Any) -> None:
    if isinstance(source, np.random.Generator):
        source.bit_generator.state = state
    elif hasattr(source, "setstate"):
        source.setstate(state)
    else:
        source.set_state(state)


def _set_seed(source: Any, seed: int) -> None:
    if isinstance(source, torch.Generator):
        source.manual_seed(seed)
    elif isinstance(source, np.random.Generator):
        source.bit_generator.state = type(source.bit_generator)(seed).state
    else:
        source.seed(seed % 2**32)


def global_generators(device: torch.device) -> list[Any]:
    """The `random` and `np.random` modules stand for their own hidden generators."""
    on_device = []
    if device.type == "cuda":
        torch.cuda.init()
        on_device.append(torch.cuda.default_generators[device.index or 0])
    return [random, np.random, torch.default_generator, *on_device]


def generators_in(holder: object) -> list[Any]:
    """The generators among an object's attributes and theirs, always in the same order."""
    found = (item for item in reachable(holder) if isinstance(item, Generator))
    own = (item for item in found if item is not torch.default_generator)
    return [item for item in own if not isinstance(item, random.SystemRandom)]


@contextmanager
def reseeded(seed: int, sources: Sequence[Any]) -> Iterator[None]:
    """Seeds these generators for the block, and leaves them afterwards as they were."""
    states = [state_of(source) for source in sources]
    for source in sources:
        _set_seed(source, seed)
    try:
        yield
    finally:
        for source, state in zip(sources, states, strict=True):
            set_state(source, state)


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seeds the global generators, which dropout, augmentation and initialisers draw from."""
    with reseeded(seed, global_generators(device)):
        yield
