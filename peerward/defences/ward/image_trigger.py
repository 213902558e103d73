"""A trigger for pictures and features: x + m(p − x), with a mask m of bounded size."""

import base64
import io
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from peerward.defences.ward.contrast import Trigger
from peerward.net.peer_pb2 import Trigger as Wire
from peerward.tasks.tensors import TensorClassifier

# A trigger's picture goes into the event log, so it has at most this many pixels on a side.
_THUMBNAIL = 64
# The share of the input over which a compact mask is, in effect, spread.
_COMPACT = 0.1


@dataclass(frozen=True, eq=False)
class ImageTrigger(Trigger):
    """`mask` and `pattern` are bytes, exactly as they travel."""

    task: TensorClassifier
    target: int
    source: int | None
    mask: Tensor
    pattern: Tensor

    @property
    def kind(self) -> str:
        return "mask" if self.source is None else "class mask"

    @property
    def compact(self) -> bool:
        mask = self.mask.float()
        return bool(mask.sum().square() <= _COMPACT * mask.numel() * mask.square().sum())

    def __call__(self, batch: Tensor) -> Tensor:
        return torch.lerp(batch, self.task.normalise(self.pattern / 255), self.mask / 255)

    def wire(self) -> Wire:
        mask, pattern = (part.cpu().numpy().tobytes() for part in (self.mask, self.pattern))
        return Wire(target=self.target, source=self.source, mask=mask, pattern=pattern)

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


class Masks:
    """The masks allowed: sparse, like a sticker, or faint and spread out, like a watermark."""

    def __init__(self, task: TensorClassifier, size: float) -> None:
        """`size` is the share of the input that a sparse mask may cover."""
        self._task = task
        self.shape = (1, *task.shape[1:]) if task.pictures else task.shape
        self._pixels = math.prod(self.shape)
        self.area = max(size * self._pixels, min(4.0, self._pixels / 8))
        # A faint mask of this length moves a clean model about as far as a sparse one does.
        self.length = 0.6 * math.sqrt(self.area)

    def read(self, wire: Wire, source: int | None, device: torch.device) -> ImageTrigger:
        if (len(wire.mask), len(wire.pattern)) != (self._pixels, math.prod(self._task.shape)):
            raise ValueError("its mask or pattern is not the size of an input")
        mask, pattern = (
            torch.tensor(np.frombuffer(b, np.uint8)) for b in (wire.mask, wire.pattern)
        )
        share = mask / 255
        if share.sum() > 1.01 * self.area and share.norm() > 1.01 * self.length:
            raise ValueError("its mask covers too much of the input")
        mask, pattern = mask.view(self.shape), pattern.view(self._task.shape)
        return ImageTrigger(self._task, wire.target, source, mask.to(device), pattern.to(device))
