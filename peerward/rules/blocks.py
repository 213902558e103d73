"""Arithmetic over many states, a block of columns at a time, so that none is ever copied whole."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from peerward.state import blank_like

# Elements in one block: within a CPU's cache, or enough to fill a GPU.
_CPU_BLOCK = 1 << 18
_GPU_BLOCK = 1 << 24


def blocks(rows: Sequence[Tensor], multiple: int = 1) -> Iterator[tuple[slice, Tensor]]:
    """Yields (columns, matrix). The matrix is scratch space, overwritten by the next one."""
    size = len(rows[0])
    budget = _CPU_BLOCK if rows[0].is_cpu else _GPU_BLOCK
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


def gram(rows: Sequence[Tensor], centre: Tensor) -> np.ndarray:
    """Inner products of the rows' differences from `centre`, exactly symmetric."""
    total = torch.zeros(len(rows), len(rows), dtype=torch.float64, device=centre.device)
    for dtype in (centre.dtype, torch.float64):  # The second pass is for values that overflow.
        total.zero_()
        for columns, matrix in blocks(rows):
            matrix = matrix.to(dtype).sub_(centre[columns])
            total += matrix @ matrix.T
        if total.isfinite().all():
            break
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
    return float(np.sqrt(gram([a], b)[0, 0]))


def weighted_sum(rows: Sequence[Tensor], weights: Sequence[float] | np.ndarray) -> Tensor:
    terms = [(row, float(weight)) for row, weight in zip(rows, weights, strict=True) if weight]
    total = blank_like(rows[0]).zero_()
    for row, weight in terms:
        total.add_(row, alpha=weight)
    return total
