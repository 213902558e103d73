"""The sliced-Wasserstein barycentre (Saranraj et al., arXiv 2609.16099)."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from peerward.core.blocks import blocks
from peerward.core.dither import round_into
from peerward.core.options import Count
from peerward.defences.base import RuleOptions
from peerward.defences.classic.matrix import Inputs, MatrixRule, Mixed
from peerward.defences.classic.ordering import middle_mean

Map = Callable[[Tensor], Tensor]
_TIE = 1e-5


class SwbOptions(RuleOptions):
    chunk: Literal[2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048] = 512
    passes: Count = 2
    rotation: Literal["hadamard", "qr"] = "hadamard"


class SwbDmOptions(SwbOptions):
    cache: bool = True


class Swb(MatrixRule):
    """Each rotated chunk is a distribution of values; the result is their trimmed barycentre,
    laid out in the order of the input nearest to it."""

    Options = SwbOptions
    uses_f = True

    @classmethod
    def assumed(cls, options: RuleOptions, n: int) -> int:
        if options.f is not None:
            return options.f
        return math.floor(n * min(0.45, options.beta + 0.05) + 1e-9)

    @classmethod
    def fewest(cls, f: int) -> int:
        return 2 * f + 1

    @classmethod
    def combine(cls, inputs: Inputs, options: Any) -> Mixed:
        n, size = len(inputs.rows), options.chunk
        rotation = _qr if options.rotation == "qr" else _hadamard
        # A stream for each pass, so that the draws do not depend on the width of a block.
        seeds = torch.randint(1 << 62, (options.passes,), generator=inputs.rng).tolist()
        streams = [np.random.default_rng(seed) for seed in seeds]
        result = inputs.room.result_like(inputs.rows[0])
        for columns, matrix in blocks(inputs.rows, multiple=size, scale=2):
            # A rotation adds values up and a distance squares them, which must not overflow.
            width, largest = matrix.shape[1], torch.finfo(matrix.dtype).max ** 0.4
            matrix.clamp_(-largest, largest)
            padded = functional.pad(matrix, (0, -width % size)) if width % size else matrix
            chunks = padded.view(n, -1, size)
            total = matrix.new_zeros(width)
            for stream in streams:
                turn, turn_back = rotation(chunks[0], stream)
                centre = _barycentre(turn(chunks), min(inputs.f, (n - 1) // 2))
                total.add_(turn_back(centre).flatten()[:width], alpha=1 / options.passes)
            round_into(result[columns], total, inputs.room.seed)
        return Mixed(result)


class SwbDm(Swb):
    """`swb` over every neighbour's latest state, whether or not it came this round."""

    Options = SwbDmOptions


def _barycentre(turned: Tensor, trim: int) -> Tensor:
    """From (inputs, chunks, size) to (chunks, size)."""
    ordered = torch.from_numpy(np.sort(turned.numpy())) if turned.is_cpu else turned.sort().values
    centre = middle_mean(ordered.flatten(1).clone(), trim).view_as(turned[0])
    gaps = ordered.sub_(centre).norm(dim=2).nan_to_num_(math.inf, math.inf)
    # Two inputs are always equally near their mean. The one that starts lower gives the order.
    tied = gaps <= gaps.amin(0) * (1 + _TIE)
    nearest = torch.where(tied, turned[:, :, 0], math.inf).argmin(0)
    medoid = turned[nearest, torch.arange(len(nearest), device=nearest.device)]
    order = torch.from_numpy(medoid.numpy().argsort()) if medoid.is_cpu else medoid.argsort()
    return torch.empty_like(centre).scatter_(1, order, centre)


def _qr(like: Tensor, stream: np.random.Generator) -> tuple[Map, Map]:
    """A fresh uniform rotation for each chunk, as the paper's authors draw them."""
    chunks, size = like.shape
    q, r = torch.linalg.qr(torch.from_numpy(stream.standard_normal((chunks, size, size))).to(like))
    q *= r.diagonal(dim1=1, dim2=2).sign()[:, None]
    return (
        lambda x: torch.einsum("nci,cij->ncj", x, q).contiguous(),
        lambda x: torch.einsum("cj,cij->ci", x, q),
    )


def _hadamard(like: Tensor, stream: np.random.Generator) -> tuple[Map, Map]:
    """Fresh signs for each chunk, then a Hadamard matrix, applied as two small factors."""
    signs = torch.from_numpy(np.where(stream.random(like.shape) < 0.5, -1.0, 1.0)).to(like)
    size = like.shape[1]
    outer = 1 << (size.bit_length() - 1) // 2
    left, right = _sylvester(outer).to(like), _sylvester(size // outer).to(like)

    def transform(x: Tensor) -> Tensor:
        return (left @ (x.view(-1, len(right)) @ right).view(-1, outer, len(right))).view_as(x)

    return lambda x: transform(x * signs), lambda x: transform(x) * signs


@cache
def _sylvester(size: int) -> Tensor:
    if size == 1:
        return torch.ones(1, 1, dtype=torch.float64)
    step = torch.tensor([[1, 1], [1, -1]], dtype=torch.float64) / math.sqrt(2)
    return torch.kron(step, _sylvester(size // 2))
