"""Memory for states. Fresh pages take longer to map than to fill, so large buffers are reused."""

import tempfile
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import numpy as np
import psutil
import torch
from torch import Tensor

from peerward.core.available import available_memory
from peerward.core.machine import return_freed_memory

# A vector of this many bytes is too large for any CPU's cache.
LARGE = 1 << 25
# A loop may hold this many bytes that it has freed.
_TOLERATED = 1 << 23
# These are the buffers that nothing refers to any more. All have one length.
_spare: dict[int, list[np.ndarray]] = {}
# This many states' worth of memory is left for gradients, an optimiser, activations and attacks.
_KEPT_FREE = 20
_spill_folders: list[Path] = []
T = TypeVar("T")


def blank(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """An uninitialised vector. A large one is NumPy's, which asks for huge pages. It is new only
    if no spare one fits, so the spare ones add nothing to the peak of memory."""
    length = size * dtype.itemsize
    if device.type != "cpu" or length < LARGE:
        return torch.empty(size, dtype=dtype, device=device)
    if length not in _spare:
        free_spare_buffers()
    try:
        memory = _spare.setdefault(length, []).pop()
    except IndexError:
        memory = _allocate(length)
    view = memory[:]
    weakref.finalize(view, _give_back, memory)
    return torch.from_numpy(view).view(dtype)


def _allocate(length: int) -> np.ndarray:
    if not _spill_folders or available_memory() > _KEPT_FREE * length:
        return np.empty(length, np.uint8)
    with tempfile.TemporaryFile(dir=_spill_folders[-1]) as file:
        # A full disk raises here. In a sparse file it would kill the process at a later write.
        np.zeros(length, np.uint8).tofile(file)
        return np.memmap(file, np.uint8, "r+", shape=length)


@contextmanager
def spilling_to(folder: Path) -> Iterator[None]:
    """While memory is short, new large vectors are nameless files in this folder. The system
    holds as much of them in memory as it has room for."""
    _spill_folders.append(folder)
    try:
        yield
    finally:
        _spill_folders.pop()
        free_spare_buffers()


def blank_like(vector: Tensor) -> Tensor:
    return blank(len(vector), vector.dtype, vector.device)


def free_spare_buffers() -> None:
    """Those that are still in use are freed too, once they are let go of."""
    _spare.clear()


@contextmanager
def without_freed_memory() -> Iterator[None]:
    """Returns freed memory to the system before the block and after it."""
    return_freed_memory()
    yield
    return_freed_memory()


def returning_memory(items: Iterable[T]) -> Iterator[T]:
    """The items, for a loop whose freed memory is returned whenever it has added up."""
    process = psutil.Process()
    before = process.memory_info().rss
    for item in items:
        yield item
        if process.memory_info().rss > before + _TOLERATED:
            return_freed_memory()
            before = process.memory_info().rss


def _give_back(memory: np.ndarray) -> None:
    _spare.get(len(memory), []).append(memory)
