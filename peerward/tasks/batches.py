"""Users' batches, which are tensors nested in any way in tuples, lists and dicts."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from peerward.tasks.base import Samples

# A path is the keys and positions that lead to one field of a batch.
Path = tuple[Any, ...]
TARGET_NAMES = ("labels", "label", "target", "targets", "y", "class", "cls")
# A node audits with a sample of its data. It stops collecting at the first of these limits.
AUDIT_SAMPLES, AUDIT_BYTES = 2048, 64 << 20
# The limit on bytes holds only once there are enough samples for every check.
_FEWEST_SAMPLES = 64


def map_tensors(function: Callable[[Path, Tensor], Any], batch: Any, path: Path = ()) -> Any:
    """A batch of the same structure, with `function(path, tensor)` in place of each tensor."""
    if isinstance(batch, Tensor):
        return function(path, batch)
    if isinstance(batch, Mapping):
        mapped: Any = copy.copy(batch) if hasattr(batch, "__setitem__") else {}
        for key, value in batch.items():
            mapped[key] = map_tensors(function, value, (*path, key))
        return mapped
    if isinstance(batch, list | tuple):
        items = [map_tensors(function, value, (*path, i)) for i, value in enumerate(batch)]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        mapped = copy.copy(batch)
        vars(mapped).update(map_tensors(function, vars(batch), path))
        return mapped
    return batch


def tensors_of(batch: Any) -> dict[Path, Tensor]:
    found: dict[Path, Tensor] = {}
    map_tensors(found.setdefault, batch)
    return found


def to_device(batch: Any, device: torch.device) -> Any:
    if hasattr(batch, "to"):
        return batch.to(device)
    return map_tensors(lambda _, tensor: tensor.to(device), batch)


def length_of(batch: Any) -> int:
    """The number of samples, judged by the first tensor. A batch without one counts as one."""
    if isinstance(batch, Samples):
        return len(batch)
    return next((len(tensor) for tensor in tensors_of(batch).values() if tensor.ndim), 1)


def target_key(batch: Any) -> Any:
    """Where the targets usually are: under a name such as `label`, or second in a tuple."""
    if isinstance(batch, Mapping):
        named = (key for name in TARGET_NAMES for key in batch if str(key).lower() == name)
        return next(named, list(batch)[1] if len(batch) == 2 and "input_ids" not in batch else None)
    return 1 if isinstance(batch, list | tuple) and len(batch) > 1 else None


def audit_sample(batches: Iterable[Any]) -> list[Any]:
    """Copies of the first batches, up to the limits on what a node keeps for its audits."""
    kept, samples, size = [], 0, 0
    for batch in batches:
        # A copy lets go of the shared memory in which a loader's workers deliver tensors.
        kept.append(map_tensors(lambda _, tensor: tensor.detach().clone(), batch))
        samples += length_of(batch)
        size += sum(tensor.nbytes for tensor in tensors_of(batch).values())
        if samples >= AUDIT_SAMPLES or (size >= AUDIT_BYTES and samples >= _FEWEST_SAMPLES):
            break
    return kept
