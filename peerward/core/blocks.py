"""Arithmetic over many states, a block of columns at a time, so that none is ever copied whole.

States may be in half precision. Each block is worked on in float32.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from peerward.core.buffers import blank_like
from peerward.core.dither import round_into, wide

# A block has few enough elements to fit a CPU's cache, or enough to keep a GPU busy.
_CPU_BLOCK = 1 << 18
_GPU_BLOCK = 1 << 24
# A distance, or a sum in half precision, is quicker in larger parts, as it makes many short calls.
_CPU_PART = 1 << 20
# Fewer elements than this are not worth a thread of their own.
_THREAD_SHARE = 1 << 23
T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Room:
    """The memory that a round's arithmetic may overwrite, and the `seed` of its rounding.

    `result` is for the mixed state, and may be one of the `states`, which nothing reads after it.
    """

    seed: int = 0
    result: Tensor | None = None
    states: Sequence[Tensor] = ()

    def result_like(self, vector: Tensor) -> Tensor:
        return blank_like(vector) if self.result is None else self.result

    def editable(self, vector: Tensor) -> Tensor:
        """The vector itself if it may be edited, and otherwise a copy."""
        is_own = any(vector is each for each in (self.result, *self.states))
        return vector if is_own else vector.clone()


NO_ROOM = Room()


def blocks(
    rows: Sequence[Tensor], multiple: int = 1, scale: int = 1
) -> Iterator[tuple[slice, Tensor]]:
    """Yields (columns, matrix). The matrix is scratch space, overwritten by the next one."""
    size = len(rows[0])
    budget = scale * _CPU_BLOCK if rows[0].is_cpu else _GPU_BLOCK
    width = max(budget // len(rows), 2048) // multiple * multiple or multiple
    scratch = rows[0].new_empty(len(rows) * min(width, size), dtype=wide(rows[0].dtype))
    for at in range(0, size, width):
        columns = slice(at, min(at + width, size))
        matrix = scratch[: len(rows) * (columns.stop - at)].view(len(rows), -1)
        if isinstance(rows, Tensor):
            matrix.copy_(rows[:, columns])
        else:
            torch.stack([row[columns] for row in rows], out=matrix)
        yield columns, matrix


def in_parts(rows: Sequence[Tensor], work: Callable[[Sequence[Tensor], slice], T]) -> list[T]:
    """Calls `work(part of the rows, its columns)` on each of torch's threads. A block is too small
    for threads to share well, and NumPy's sort uses only one."""
    size, threads = len(rows[0]), torch.get_num_threads()
    count = min(threads, len(rows) * size // _THREAD_SHARE) if rows[0].is_cpu else 1
    if count < 2:
        return [work(rows, slice(0, size))]
    spans = [slice(i * size // count, (i + 1) * size // count) for i in range(count)]
    parts = [rows[:, s] if isinstance(rows, Tensor) else [row[s] for row in rows] for s in spans]
    try:
        with ThreadPoolExecutor(count, initializer=torch.set_num_threads, initargs=(1,)) as pool:
            return list(pool.map(work, parts, spans))
    finally:
        torch.set_num_threads(threads)


def gram(rows: Sequence[Tensor], centre: Tensor) -> np.ndarray:
    """Inner products of the rows' differences from `centre`, exactly symmetric."""

    def products(part: Sequence[Tensor], span: slice) -> Tensor:
        total = torch.zeros(len(rows), len(rows), dtype=torch.float64, device=centre.device)
        # The second pass is for values that overflow.
        for dtype in (wide(centre.dtype), torch.float64):
            total.zero_()
            for columns, matrix in blocks(part):
                matrix = matrix.to(dtype).sub_(centre[span][columns])
                total += matrix @ matrix.T
            if total.isfinite().all():
                break
        return total

    total = torch.stack(in_parts(rows, products)).sum(0)
    return ((total + total.T) / 2).cpu().numpy()


def central_row(rows: Sequence[Tensor]) -> Tensor:
    """A row of middling size. Differences from it keep their precision beside huge outliers."""
    step = max(1, len(rows[0]) // 1024)
    sizes = torch.stack([row[::step] for row in rows]).double().norm(dim=1)
    return rows[int(sizes.argsort(stable=True)[(len(rows) - 1) // 2])]


def squared_distances(products: np.ndarray) -> np.ndarray:
    squares = products.diagonal()
    return np.maximum(squares[:, None] + squares - 2 * products, 0)


def distance(a: Tensor, b: Tensor) -> float:
    return _root_of_squares(_differences(a, b))


def length(vector: Tensor) -> float:
    return _root_of_squares(_measured_blocks(vector))


def largest_gaps(a: Tensor, b: Tensor, count: int) -> Tensor:
    """The largest absolute differences of each block, among which are the `count` largest."""
    gaps = (each.abs_() for each in _differences(a, b))
    return torch.cat([each.topk(min(count, len(each))).values for each in gaps])


def _differences(a: Tensor, b: Tensor) -> Iterator[Tensor]:
    scratch = _scratch_for(a, a.dtype if a.dtype == torch.bfloat16 else None)
    for x, y in zip(_measured_blocks(a), _measured_blocks(b), strict=True):
        yield torch.sub(x, y, out=scratch[: len(x)])


def _measured_blocks(vector: Tensor) -> Iterator[Tensor]:
    """bfloat16 cannot overflow sooner than float32, and torch adds its squares up in float32. So it
    is measured as it is, to its own precision, which takes half the time."""
    return iter(split(vector)) if vector.dtype == torch.bfloat16 else _wide_blocks(vector)


def split(vector: Tensor) -> Sequence[Tensor]:
    return vector.split(_CPU_PART if vector.is_cpu else _GPU_BLOCK)


def _wide_blocks(vector: Tensor) -> Iterator[Tensor]:
    """Its blocks in float32 or wider. Each lasts until the next, and must not be edited.

    With a new tensor for each, the C library may keep the memory of them all.
    """
    if vector.dtype == wide(vector.dtype):
        return iter(split(vector))
    memory = _scratch_for(vector)
    return (memory[: len(part)].copy_(part) for part in split(vector))


def _scratch_for(vector: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    size = min(len(vector), _CPU_PART if vector.is_cpu else _GPU_BLOCK)
    return vector.new_empty(size, dtype=dtype or wide(vector.dtype))


def _root_of_squares(parts: Iterable[Tensor]) -> float:
    def squares(part: Tensor) -> Tensor:
        return part.norm().double().square() if part.dtype == torch.bfloat16 else part.dot(part)

    return float(torch.stack(list(map(squares, parts))).double().sum().sqrt())


def weighted_sum(
    rows: Sequence[Tensor], weights: Sequence[float] | np.ndarray, room: Room = NO_ROOM
) -> Tensor:
    terms = [(row, float(weight)) for row, weight in zip(rows, weights, strict=True) if weight]
    total = room.result_like(rows[0])
    if not terms:
        return total.zero_()
    counted, factors = zip(*terms, strict=True)
    if total.dtype == wide(total.dtype):
        _add_up(counted, factors, total)
    else:
        _add_up_in_float32(counted, factors, total, room.seed)
    return total


def _add_up(rows: Sequence[Tensor], weights: Sequence[float], total: Tensor) -> None:
    """A part stays in the cache while every row is added to it. `total` may be one of the rows, so
    only the last addition writes to it."""
    size = _CPU_BLOCK if total.is_cpu else _GPU_BLOCK
    scratch, zero = total.new_empty(min(size, len(total))), total.new_zeros(())
    for part, *pieces in zip(*(each.split(size) for each in (total, *rows)), strict=True):
        so_far = zero
        for piece, weight in zip(pieces[:-1], weights, strict=False):
            so_far = torch.add(so_far, piece, alpha=weight, out=scratch[: len(part)])
        torch.add(so_far, pieces[-1], alpha=weights[-1], out=part)


def _add_up_in_float32(
    rows: Sequence[Tensor], weights: Sequence[float], total: Tensor, seed: int
) -> None:
    """An average is kept as a running mean, which saves the pass that scales the first row."""
    is_average = min(weights) > 0 and math.isclose(sum(weights), 1)
    scratch, widened = _scratch_for(total), _scratch_for(total)
    for part, first, *pieces in zip(split(total), *map(split, rows), strict=True):
        sums, so_far = scratch[: len(part)].copy_(first), weights[0]
        if not is_average:
            sums *= so_far
        for piece, weight in zip(pieces, weights[1:], strict=True):
            values, so_far = widened[: len(part)].copy_(piece), so_far + weight
            if is_average:
                sums.lerp_(values, weight / so_far)
            else:
                sums.add_(values, alpha=weight)
        round_into(part, sums, seed)


def as_state(vector: Tensor, like: Tensor, seed: int = 0) -> Tensor:
    """A rule's or an attack's result, in the dtype and on the device in which states are kept."""
    if vector.dtype == like.dtype or like.dtype == wide(like.dtype):
        return (
            vector if _is_state(vector, like) else vector.detach().to(like).flatten().contiguous()
        )
    values = vector.detach().flatten()
    result = like.new_empty(len(values))
    for target, part in zip(result.split(_CPU_BLOCK), values.split(_CPU_BLOCK), strict=True):
        round_into(target, part.to(like.device, torch.float32, copy=True), seed)
    return result


def _is_state(vector: Tensor, like: Tensor) -> bool:
    is_flat = vector.ndim == 1 and vector.is_contiguous() and not vector.requires_grad
    return is_flat and (vector.dtype, vector.device) == (like.dtype, like.device)
