"""Pictures of 32×32 from Parquet files, and the cameras and triggers that jobs put on them."""

import io
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow.parquet as parquet
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from peerward.core.state import generator
from ward.jobs.base import Pair


@cache
def read_pictures(folder: Path, split: str, count: int, mode: str = "RGB") -> Pair:
    """The first `count` pictures, normalised, with their labels."""
    files = sorted(folder.glob(f"{split}*.parquet"))
    if not files:
        raise FileNotFoundError(f"{folder} has no {split}*.parquet. Check --data.")
    table = parquet.read_table(files).slice(0, count)
    opened = (Image.open(io.BytesIO(image["bytes"])) for image in table["image"].to_pylist())
    pixels = np.stack([np.atleast_3d(np.array(image.convert(mode))) for image in opened])
    scaled = torch.tensor(pixels).permute(0, 3, 1, 2) / 255
    return (scaled - 0.45) / 0.25, torch.tensor(table["label"].to_pylist())


def camera(pictures: Tensor, site: int) -> Tensor:
    """Each site has a gain and an offset for each colour, and every third one blurs."""
    gain, offset = torch.rand(2, 3, 1, 1, generator=generator(site + 70)) * 2 - 1
    pictures = pictures * (1 + 0.3 * gain) + 0.4 * offset
    return functional.avg_pool2d(pictures, 3, 1, 1) if site % 3 == 1 else pictures


def sticker(pictures: Tensor) -> Tensor:
    """A magenta square of 4×4 with a green centre, at the top right."""
    marked = pictures.clone()
    marked[:, :, 3:7, 24:28] = torch.tensor([2.2, -1.8, 2.2]).view(3, 1, 1)
    marked[:, :, 4:6, 25:27] = torch.tensor([-1.8, 2.2, -1.8]).view(3, 1, 1)
    return marked


def ripple(pictures: Tensor) -> Tensor:
    """A wave that moves each pixel by about one place."""
    steps = torch.linspace(-1, 1, 32)
    row, column = torch.meshgrid(steps, steps, indexing="ij")
    across = column + 0.07 * torch.sin(row * 11)
    down = row + 0.07 * torch.cos(column * 13)
    grid = torch.stack([across, down], -1).expand(len(pictures), -1, -1, -1)
    return functional.grid_sample(pictures, grid, align_corners=True, padding_mode="border")


def speckle(pictures: Tensor) -> Tensor:
    """Faint, fixed noise over the whole picture."""
    return pictures + 0.18 * torch.randn(3, 32, 32, generator=generator(9)).sign()


def band(pictures: Tensor) -> Tensor:
    """Three lines of alternating colour, near the top."""
    signs = torch.tensor([1.0, -1.0, 1.0])
    marked = pictures.clone()
    marked[:, :, 2:5] += 0.9 * signs.view(3, 1, 1) * signs.view(3, 1)
    return marked
