"""Objects that are checkpointed beside the model, such as an optimiser and its scheduler.

Their states hold tuples, number keys and arrays, which JSON would lose or change. Those are
written with a tag that names their type, so that nothing has to be pickled.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from peerward.core import randomness
from peerward.core.errors import InputError, listed, users_code

_COLLECTIONS: dict[str, Callable[[Any], Any]] = {"list": list, "tuple": tuple, "set": set}


def pack(value: Any) -> Any:
    """The value as JSON values and tensors."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        return {"array": [value.dtype.str, value.tolist(), isinstance(value, np.ndarray)]}
    if value is None or isinstance(value, Tensor | str | int | float):
        return value
    if isinstance(value, Mapping):
        tag = "counter" if isinstance(value, Counter) else "dict"
        return {tag: [[pack(key), pack(each)] for key, each in value.items()]}
    for tag, kind in _COLLECTIONS.items():
        if isinstance(value, kind):  # type: ignore[arg-type]
            return {tag: [pack(each) for each in value]}
    raise TypeError(f"its state holds a {type(value).__name__}")


def unpack(value: Any) -> Any:
    """Tensors come back on the CPU, from where `load_state_dict` moves them as it needs."""
    if not isinstance(value, dict):
        return value.cpu() if isinstance(value, Tensor) else value
    ((tag, items),) = value.items()
    if tag == "array":
        array = np.array(items[1], dtype=items[0])
        return array if items[2] else array[()]
    if tag in _COLLECTIONS:
        return _COLLECTIONS[tag](map(unpack, items))
    pairs = {unpack(key): unpack(each) for key, each in items}
    return Counter(pairs) if tag == "counter" else pairs


class Generators:
    """Random generators, with the methods of an object that can be kept."""

    def __init__(self, sources: Sequence[Any]) -> None:
        self._sources = sources

    def state_dict(self) -> list[Any]:
        return [randomness.state_of(source) for source in self._sources]

    def load_state_dict(self, states: list[Any]) -> None:
        """A script that has moved between a GPU and the CPU has other generators, and goes on."""
        if len(states) == len(self._sources):
            for source, state in zip(self._sources, states, strict=True):
                randomness.set_state(source, state)


class Kept:
    """Named objects that each have `state_dict` and `load_state_dict`."""

    def __init__(self, objects: Mapping[str, Any] | None = None) -> None:
        self._objects = dict(objects or {})

    def state(self) -> dict[str, Any]:
        states = {}
        for name, item in self._objects.items():
            fix = "Its state_dict() may hold tensors, arrays, numbers and text, in lists and dicts."
            with users_code(f"{type(item).__name__} cannot be kept", fix):
                states[name] = pack(item.state_dict())
        return states

    @torch.no_grad()
    def restore(self, states: Mapping[str, Any]) -> None:
        fix = "Keep the same objects in the same order as before, or start in a new folder."
        if differing := states.keys() ^ self._objects.keys():
            raise InputError(f"The checkpoint differs in {listed(sorted(differing))}. {fix}")
        for name, item in self._objects.items():
            with users_code(f"The checkpoint does not fit {type(item).__name__}", fix):
                item.load_state_dict(unpack(states[name]))
