"""Arithmetic over many states, a block of columns at a time, so that none is ever copied whole."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from peerward.core.state import blank_like

# A block has few enough elements to fit a CPU's cache, or enough to keep a GPU busy.
_CPU_BLOCK = 1 << 18
_GPU_BLOCK = 1 << 24
# Fewer elements than this are not worth a thread of their own.
_THREAD_SHARE = 1 << 23
T = TypeVar("T")


def blocks(
    rows: Sequence[Tensor], multiple: int = 1, scale: int = 1
) -> Iterator[tuple[slice, Tensor]]:
    """Yields (columns, matrix). The matrix is scratch space, overwritten by the next one."""
    size = len(rows[0])
    budget = scale * _CPU_BLOCK if rows[0].is_cpu else _GPU_BLOCK
    width = max(budget // len(rows), 2048) // multiple * multiple or multiple
    scratch = rows[0].new_empty(len(rows) * min(width, size))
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
        for dtype in (centre.dtype, torch.float64):  # The second pass is for values that overflow.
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
    return _root_of_squares(x - y for x, y in zip(_split(a), _split(b), strict=True))


def length(vector: Tensor) -> float:
    return _root_of_squares(_split(vector))


def _split(vector: Tensor) -> Sequence[Tensor]:
    return vector.split(_CPU_BLOCK if vector.is_cpu else _GPU_BLOCK)


def _root_of_squares(parts: Iterable[Tensor]) -> float:
    return float(torch.stack([torch.dot(part, part) for part in parts]).double().sum().sqrt())


def weighted_sum(rows: Sequence[Tensor], weights: Sequence[float] | np.ndarray) -> Tensor:
    terms = [(row, float(weight)) for row, weight in zip(rows, weights, strict=True) if weight]
    total = blank_like(rows[0])
    zero = total.new_zeros(())
    # The sum is made a block at a time, which stays in the cache while every row is added to it.
    for part, *pieces in zip(_split(total), *(_split(row) for row, _ in terms), strict=True):
        so_far = zero
        for piece, (_, weight) in zip(pieces, terms, strict=True):
            so_far = torch.add(so_far, piece, alpha=weight, out=part)
    return total if terms else total.zero_()
