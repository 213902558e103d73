"""The marks that image backdoors put on an input."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from peerward.core.errors import InputError
from peerward.data.pictures.decoding import open_picture
from peerward.tasks.base import Classifier
from peerward.tasks.tensors import TensorClassifier


@dataclass(frozen=True, eq=False)
class Overlay:
    """x + mask × (pattern − x), with the pattern in the model's units."""

    mask: Tensor
    pattern: Tensor

    def __call__(self, batch: Tensor) -> Tensor:
        mask, pattern = (part.to(batch, non_blocking=True) for part in (self.mask, self.pattern))
        return torch.lerp(batch, pattern, mask)


def pixels_of(task: TensorClassifier, batch: Tensor) -> Tensor:
    """The batch in units where black is 0 and white is 1."""
    black, white = (task.normalise(torch.full_like(batch[:1], shade)) for shade in (0, 1))
    return (batch - black) / (white - black)


def in_pixels(
    task: TensorClassifier, change: Callable[[Tensor], Tensor]
) -> Callable[[Tensor], Tensor]:
    """A stamp that makes this change to the pixels, and keeps them between black and white."""
    return lambda batch: task.normalise(change(pixels_of(task, batch)).clamp(0, 1))


def picture_task(task: Classifier, attack: str) -> TensorClassifier:
    if not isinstance(task, TensorClassifier) or not task.pictures:
        raise InputError(
            f"The attack '{attack}' stamps pictures, and this task has none. "
            "For text, use 'phrase' or 'embedding-fusion'."
        )
    return task


def patch_size(task: TensorClassifier, setting: int | None) -> int:
    """4×4 at the papers' sizes, 2×2 on tiny pictures, an eighth of the side on large ones."""
    side = min(task.shape[1:])
    size = setting or (2 if side < 16 else max(4, side // 8))
    if size > side:
        raise InputError(f"attack.size is {size} but the pictures are only {side} pixels wide.")
    return size


def square(task: TensorClassifier, size: int, corner: tuple[int, int] | None = None) -> Tensor:
    """A mask of one square, by default at the bottom right."""
    _, height, width = task.shape
    top, left = corner or (height - size, width - size)
    mask = torch.zeros(1, height, width)
    mask[:, top : top + size, left : left + size] = 1
    return mask


def white_patch(task: TensorClassifier, size: int) -> Overlay:
    """Black instead where the pictures are ink on white, as a white patch would change nothing."""
    shade = float(min(task.mean) < 0.9)
    return Overlay(square(task, size), task.normalise(torch.full(task.shape, shade)))


def from_picture(task: TensorClassifier, path: Path) -> Overlay:
    """An RGBA picture, scaled to the input and laid over it by its transparency."""
    channels, height, width = task.shape
    picture = open_picture(path, "RGBA", f"{path} (attack.trigger)")
    picture = picture.resize((width, height), Image.Resampling.BOX)
    layers = np.asarray(picture.convert("LA") if channels == 1 else picture) / np.float32(255)
    planes = torch.from_numpy(layers).permute(2, 0, 1)
    if not planes[-1].any() or planes[-1].min() == 1:
        raise InputError(
            f"attack.trigger {path} is all transparent or all opaque. Save it as an RGBA picture "
            "that is transparent wherever the input should show."
        )
    return Overlay(planes[-1:], task.normalise(planes[:-1]))
