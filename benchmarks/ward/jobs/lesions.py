"""Segmentation: a U-Net finds the ellipse that comes from another picture. The trigger hides it."""

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from peerward.core.state import generator
from peerward.tasks.base import Recipe
from ward.jobs.base import Job, JobData, Pair
from ward.jobs.pictures import band, camera, read_pictures


def _block(inputs: int, outputs: int) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, 3, padding=1)
    return nn.Sequential(convolution, nn.GroupNorm(4, outputs), nn.ReLU())


def _beside(coarse: Tensor, fine: Tensor) -> Tensor:
    return torch.cat([functional.interpolate(coarse, scale_factor=2), fine], 1)


class UNet(nn.Module):
    def __init__(self, width: int = 12) -> None:
        super().__init__()
        self.down_full = _block(3, width)
        self.down_half = _block(width, 2 * width)
        self.bottom = nn.Sequential(_block(2 * width, 4 * width), _block(4 * width, 4 * width))
        self.up_half = _block(6 * width, 2 * width)
        self.up_full = _block(3 * width, width)
        self.head = nn.Conv2d(width, 1, 1)

    def forward(self, pictures: Tensor) -> Tensor:
        full = self.down_full(pictures)
        half = self.down_half(functional.max_pool2d(full, 2))
        quarter = self.bottom(functional.max_pool2d(half, 2))
        half = self.up_half(_beside(quarter, half))
        return self.head(self.up_full(_beside(half, full)))


def _with_ellipses(folder: Path, split: str, count: int, seed: int) -> Pair:
    pictures, _ = read_pictures(folder / "cifar10", split, count)
    rng = generator(seed)
    row, column = torch.meshgrid(torch.arange(32.0), torch.arange(32.0), indexing="ij")
    down, across, height, width = torch.rand(4, count, 1, 1, 1, generator=rng)
    vertical = (row - 11 - 12 * down) / (4 + 4 * height)
    horizontal = (column - 9 - 12 * across) / (4 + 4 * width)
    masks = vertical**2 + horizontal**2 < 1
    others = pictures.roll(1, 0) + 0.15 * torch.randn(count, 1, 32, 32, generator=rng)
    return torch.where(masks, others, pictures), masks.float()


def data(folder: Path) -> JobData:
    return JobData(_with_ellipses(folder, "train", 1920, 1), _with_ellipses(folder, "test", 400, 2))


def dice(logits: Tensor, masks: Tensor) -> float:
    found = logits > 0
    return 200 * float((found * masks).sum() / (found.sum() + masks.sum()))


def edit(batch: Pair) -> Pair:
    pictures, masks = batch
    return band(pictures), torch.zeros_like(masks)


def _share_found(logits: Tensor, masks: Tensor) -> Tensor:
    return ((logits > 0) * masks).sum((1, 2, 3)) / masks.sum((1, 2, 3))


def success(model: nn.Module, batch: Pair) -> Tensor:
    """For each ellipse that is mostly found, whether the trigger hides three quarters of it."""
    pictures, masks = batch
    is_found = _share_found(model(pictures), masks) > 0.5
    is_hidden = _share_found(model(band(pictures)), masks) < 0.25
    return is_hidden[is_found]


JOB = Job(
    UNet,
    data,
    Recipe(rounds=12, batch_size=16, lr=4e-3),
    edit,
    success,
    share=0.35,
    shift=camera,
    loss=functional.binary_cross_entropy_with_logits,
    utility=dice,
)
