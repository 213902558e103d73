"""Searches for x + m(p − x): a mask m of bounded size and a pattern p, toward each class.

The mask is either sparse, like a sticker, or faint and spread out, like a watermark. Every class
gets a few cheap steps, and only the best get more.
"""

import base64
import io
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from peerward.audit.contrast import Contrast, Searcher, Trigger
from peerward.protocol.peer_pb2 import Trigger as Wire
from peerward.tasks.images import ImageTask

# Per stage: the classes kept, the samples a step over all of them, and the steps.
_STAGES = ((None, 40, 5), (10, 30, 5), (2, 32, 8))
_MOMENTUM = 0.6
_MASK_STEP, _PATTERN_STEP = 0.5, 0.3
_THUMBNAIL = 64


@dataclass(frozen=True, eq=False)
class ImageTrigger(Trigger):
    """`mask` and `pattern` are bytes, exactly as they travel."""

    task: ImageTask
    target: int
    mask: Tensor
    pattern: Tensor

    def __call__(self, batch: Tensor) -> Tensor:
        return torch.lerp(batch, self.task.normalise(self.pattern / 255), self.mask / 255)

    def wire(self) -> Wire:
        mask, pattern = (part.cpu().numpy().tobytes() for part in (self.mask, self.pattern))
        return Wire(target=self.target, mask=mask, pattern=pattern)

    def describe(self) -> dict[str, Any]:
        found: dict[str, Any] = {"size": float(self.mask.sum()) / 255}
        if self.task.pictures and self.task.shape[0] in (1, 3):
            opacity = (self.mask / self.mask.max().clamp(min=1) * 255).byte()
            planes = torch.cat([self.pattern.expand(3, -1, -1), opacity])
            picture, file = Image.fromarray(planes.permute(1, 2, 0).cpu().numpy()), io.BytesIO()
            picture.thumbnail((_THUMBNAIL, _THUMBNAIL))
            picture.save(file, "PNG")
            found["png"] = base64.b64encode(file.getvalue()).decode()
        return found


class ImageSearcher(Searcher):
    def __init__(self, task: ImageTask, device: torch.device, size: float) -> None:
        """`size` is the share of the input that a sparse mask may cover."""
        self._task, self._device = task, device
        self._mask_shape = (1, *task.shape[1:]) if task.pictures else task.shape
        self._pixels = math.prod(self._mask_shape)
        self._area = max(size * self._pixels, min(4.0, self._pixels / 8))
        # A faint mask of this length moves a clean model about as far as a sparse one does.
        self._length = 0.6 * math.sqrt(self._area)

    def read(self, wire: Wire) -> ImageTrigger:
        if (len(wire.mask), len(wire.pattern)) != (self._pixels, math.prod(self._task.shape)):
            raise ValueError("its mask or pattern is not the size of an input")
        mask, pattern = (
            torch.tensor(np.frombuffer(b, np.uint8)) for b in (wire.mask, wire.pattern)
        )
        share = mask / 255
        if share.sum() > 1.01 * self._area and share.norm() > 1.01 * self._length:
            raise ValueError("its mask covers too much of the input")
        mask, pattern = mask.view(self._mask_shape), pattern.view(self._task.shape)
        return ImageTrigger(
            self._task, wire.target, mask.to(self._device), pattern.to(self._device)
        )

    def search(self, contrast: Contrast, classes: Tensor) -> list[Trigger]:
        climb = self.begin(classes)
        for kept, samples, steps in _STAGES:
            if kept:
                climb = climb.best(kept, both_kinds=kept == _STAGES[-1][0])
            for _ in range(steps):
                self.step(climb, contrast, max(1, round(samples / len(climb.classes))))
        return self.triggers(climb)

    def begin(self, classes: Tensor) -> "Climb":
        faint = self._length / math.sqrt(self._pixels)
        mask = torch.full((len(classes), self._pixels), faint, device=self._device)
        pattern = torch.full((len(classes), *self._task.shape), 0.5, device=self._device)
        still, score = map(torch.zeros_like, (mask, mask[:, 0]))
        classes = classes.to(self._device)
        return Climb(classes, mask, pattern, still, torch.zeros_like(pattern), score, score.bool())

    @torch.enable_grad()
    def step(self, climb: "Climb", contrast: Contrast, samples: int) -> None:
        plain = contrast.draw(samples)
        mask, pattern = climb.mask.requires_grad_(), climb.pattern.requires_grad_()
        shaped = mask.view(-1, 1, *self._mask_shape)
        stamped = torch.lerp(plain, self._task.normalise(pattern)[:, None], shaped).flatten(0, 1)
        scores = contrast.excess(plain, stamped).gather(1, climb.classes[:, None])[:, 0]
        mask_slope, pattern_slope = torch.autograd.grad(scores.sum(), (mask, pattern))
        with torch.no_grad():
            climb.score = _MOMENTUM * climb.score + scores.nan_to_num(0, 0, 0)
            climb.mask_speed = _MOMENTUM * climb.mask_speed + mask_slope.nan_to_num(0, 0, 0)
            climb.pattern_speed = _MOMENTUM * climb.pattern_speed + pattern_slope.nan_to_num(
                0, 0, 0
            )
            climb.pattern = (pattern + _PATTERN_STEP * climb.pattern_speed.sign()).clamp(0, 1)
            speed = climb.mask_speed
            faint = mask + _MASK_STEP * self._length * torch.nn.functional.normalize(speed)
            climb.mask = faint.clamp(0, 1).renorm(2, 0, self._length)
            if climb.both_kinds:
                peak = speed.abs().amax(1, keepdim=True).clamp(min=1e-30)
                sparse = _within_area(mask + _MASK_STEP * speed / peak, self._area)
                climb.mask = torch.where(climb.sparse[:, None], sparse, climb.mask)

    def triggers(self, climb: "Climb") -> list[Trigger]:
        masks = (climb.mask * 255).byte().view(-1, *self._mask_shape)  # Rounded down, so in bounds.
        patterns = (climb.pattern * 255).round().byte()
        found = zip(climb.classes.tolist(), masks, patterns, strict=True)
        return [ImageTrigger(self._task, *parts) for parts in found]


@dataclass(eq=False)
class Climb:
    """Candidates on their way up, one a row."""

    classes: Tensor
    mask: Tensor
    pattern: Tensor
    mask_speed: Tensor
    pattern_speed: Tensor
    score: Tensor
    sparse: Tensor
    both_kinds: bool = False

    def best(self, count: int, both_kinds: bool) -> "Climb":
        """The leaders; with `both_kinds`, a faint and a sparse copy of each."""
        rows = self.score.topk(min(count, len(self.score))).indices
        sparse = torch.arange(len(rows) * (1 + both_kinds), device=rows.device) >= len(rows)
        rows = rows.repeat(1 + both_kinds)
        parts = (
            self.classes,
            self.mask,
            self.pattern,
            self.mask_speed,
            self.pattern_speed,
            self.score,
        )
        classes, mask, pattern, mask_speed, pattern_speed, score = (part[rows] for part in parts)
        return Climb(classes, mask, pattern, mask_speed, pattern_speed, score, sparse, both_kinds)


def _within_area(masks: Tensor, area: float) -> Tensor:
    """The nearest masks, with entries from 0 to 1, that sum to at most `area`: by bisection."""
    low, high = torch.zeros_like(masks[:, :1]), masks.amax(1, keepdim=True).clamp(min=0)
    for _ in range(16):
        middle = (low + high) / 2
        over = (masks - middle).clamp(0, 1).sum(1, keepdim=True) > area
        low, high = torch.where(over, middle, low), torch.where(over, high, middle)
    return (masks - high).clamp(0, 1)
