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
from peerward.core.attributes import optimisers_in
from peerward.core.errors import InputError, listed, users_code
from peerward.tasks.batches import tensors_of

# A larger array is kept as a tensor, since a checkpoint's JSON is limited in size.
_IN_JSON = 1024
_COLLECTIONS: dict[str, Callable[[Any], Any]] = {"list": list, "tuple": tuple, "set": set}


def pack(value: Any) -> Any:
    """The value as JSON values and tensors."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf" and value.size > _IN_JSON:
        data = torch.tensor(np.ascontiguousarray(value).reshape(-1).view(np.uint8))
        return {"bytes of an array": [value.dtype.str, list(value.shape), data]}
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
    if tag == "bytes of an array":
        return items[2].cpu().numpy().view(items[0]).reshape(items[1]).copy()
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
            fix = (
                "Its state_dict() may hold tensors, arrays, numbers and text, in lists and dicts. "
                "To train without being able to resume, set the site's 'checkpoints: false'."
            )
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
                load_into(item, unpack(states[name]))

    def is_finite(self) -> bool:
        return all(is_finite(item.state_dict()) for item in self._objects.values())

    @torch.no_grad()
    def roll_back(self, earlier: Mapping[str, Any]) -> list[str]:
        """Puts back, from an `earlier` state, the parts that hold NaN or infinity. The rest stays,
        such as a scheduler's place. Returns the names of the objects that still hold NaN."""
        spoilt = []
        for name, item in self._objects.items():
            if name in earlier and not is_finite(state := item.state_dict()):
                load_into(item, _rolled_back(state, unpack(earlier[name])))
            if any(tensor.isnan().any() for tensor in tensors_of(item.state_dict()).values()):
                spoilt.append(name)
        return spoilt


def load_into(item: Any, state: Any) -> None:
    """A checkpoint holds every tensor in row-major order, and a fused optimiser takes the memory of
    its state to be laid out as that of the parameter is."""
    item.load_state_dict(state)
    for optimiser in optimisers_in(item):
        for parameter, own in optimiser.state.items():
            for key, value in own.items() if isinstance(own, dict) else ():
                is_alike = isinstance(value, Tensor) and value.shape == parameter.shape
                if is_alike and not value.is_sparse and not parameter.is_contiguous():
                    own[key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)


def is_finite(state: Any) -> bool:
    return all(tensor.isfinite().all() for tensor in tensors_of(state).values())


def _rolled_back(state: Any, earlier: Any) -> Any:
    if is_finite(state):
        return state
    if isinstance(state, Mapping) and isinstance(earlier, Mapping):
        if state.keys() >= {"state", "param_groups"}:
            # An optimiser's moments and counts go back together. Its learning rate stays.
            return {**earlier, "param_groups": state["param_groups"]}
        if state.keys() == earlier.keys():
            return {key: _rolled_back(state[key], earlier[key]) for key in state}
    if isinstance(state, list) and isinstance(earlier, list) and len(state) == len(earlier):
        return list(map(_rolled_back, state, earlier))
    return earlier
