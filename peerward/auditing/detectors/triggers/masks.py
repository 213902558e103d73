"""Searches pictures and features for a trigger x + m(p − x), whose mask m is small.

A mask is sparse, like a sticker, or faint and spread out, like a watermark. Both are fitted by
Frank-Wolfe steps on the sum of the gradients so far. Classes are dropped by successive halving.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from peerward.auditing.comparison import SAMPLES
from peerward.auditing.detectors.triggers.contrast import Contrast, Trigger, excess_gains
from peerward.data.pictures.decoding import thumbnail
from peerward.tasks.tensors import TensorClassifier

# A sparse mask covers this share of the input, and at least this many pixels.
_SHARE, _LEAST_AREA = 0.02, 4
# The steps between two halvings.
_STEPS = 6
# A trigger's picture goes into the event log, so it has at most this many pixels on a side.
_THUMBNAIL = 64


class _Candidates(NamedTuple):
    """Triggers that are being fitted, one a row. `slope` sums the gradients, and `base` their
    products with the plain samples, so covering a pixel with p is worth slope × p − base."""

    targets: Tensor
    mask: Tensor
    slope: Tensor
    base: Tensor


class MaskSearch:
    """One search of one suspect, for sparse masks or for faint ones."""

    def __init__(self, task: TensorClassifier, contrast: Contrast, is_sparse: bool) -> None:
        self._task, self._contrast, self._is_sparse = task, contrast, is_sparse
        self._shape = (1, *task.shape[1:]) if task.pictures else task.shape
        pixels = math.prod(self._shape)
        self._area = max(int(_SHARE * pixels), min(_LEAST_AREA, pixels))

    def finalists(self, targets: Tensor) -> list[Trigger]:
        """The best trigger toward each of the two likeliest `targets`."""
        masks = torch.zeros(len(targets), *self._shape, device=targets.device)
        zeros = torch.zeros(len(targets), *self._task.shape, device=targets.device)
        some, gains = self._fit(_Candidates(targets, masks, zeros, zeros))
        while len(some.targets) > 2:
            better_half = gains.topk(math.ceil(len(some.targets) / 2)).indices
            some, gains = self._fit(_Candidates(*(each[better_half] for each in some)))
        return [self._trigger(some, row) for row in range(len(some.targets))]

    def _fit(self, some: _Candidates) -> tuple[_Candidates, Tensor]:
        """Also returns their summed gains. Later steps count more, as their masks fit better."""
        total = torch.zeros(len(some.targets), device=some.mask.device)
        for step in range(_STEPS):
            some, gains = self._step(some, 2 / (step + 2))
            total += step * gains
        return some, total

    @torch.enable_grad()
    def _step(self, some: _Candidates, stride: float) -> tuple[_Candidates, Tensor]:
        """Moves each mask by `stride` toward the best. Also returns the gains before the move."""
        plain = self._contrast.draw(math.ceil(SAMPLES / len(some.targets)))
        stamped = _stamp(plain, self._pattern(some)[:, None], some.mask[:, None])
        stamped.requires_grad_()
        gains = excess_gains(self._contrast.changes(plain, stamped.flatten(0, 1)), some.targets)
        slope = torch.autograd.grad(gains.sum(), stamped)[0].float().nan_to_num(0, 0, 0)
        slope = functional.normalize(slope.flatten(1)).view_as(slope)
        some = some._replace(slope=some.slope + slope.sum(1))
        some = some._replace(base=some.base + (slope * plain).sum(1))
        some = some._replace(mask=some.mask.lerp(self._best_masks(some), stride))
        return some, gains.detach().nan_to_num(0, 0, 0)

    def _pattern(self, some: _Candidates) -> Tensor:
        return self._task.normalise((some.slope > 0).float())

    def _best_masks(self, some: _Candidates) -> Tensor:
        worth = some.slope * self._pattern(some) - some.base
        worth = worth.sum(1, keepdim=True) if self._task.pictures else worth
        worth = worth.relu().to(some.mask)
        flat = worth.flatten(1)
        if self._is_sparse:
            masks = torch.zeros_like(flat).scatter_(1, flat.topk(self._area).indices, 1.0)
        else:
            masks = functional.normalize(flat) * math.sqrt(self._area)  # As long as a sparse one.
        return masks.clamp(max=1).view_as(worth)

    def _trigger(self, some: _Candidates, row: int) -> Trigger:
        pattern, mask = self._pattern(some)[row], some.mask[row]
        facts: dict[str, Any] = {"size": float(mask.sum())}
        if self._task.pictures and self._task.shape[0] in (1, 3):
            facts["png"] = _png(some.slope[row] > 0, mask)
        return Trigger(int(some.targets[row]), lambda batch: _stamp(batch, pattern, mask), facts)


def _stamp(plain: Tensor, pattern: Tensor, mask: Tensor) -> Tensor:
    return plain.lerp(pattern.to(plain), mask.to(plain))


def _png(is_white: Tensor, mask: Tensor) -> str:
    """The pattern, with the mask as its opacity, in base 64."""
    opacity = (mask / mask.max()).nan_to_num(0)
    planes = torch.cat([is_white.float().expand(3, -1, -1), opacity])
    return thumbnail((255 * planes).byte(), _THUMBNAIL)
