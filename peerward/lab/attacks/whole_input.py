"""Backdoors whose trigger is no sticker: it changes the whole picture, or columns of a table."""

import math
from collections.abc import Callable
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from peerward.core.options import Count, Index, Positive, Share
from peerward.lab.attacks.backdoors import Boosted, Poisoner, PoisonOptions
from peerward.lab.attacks.triggers import Overlay, in_pixels, picture_task
from peerward.tasks.base import Classifier

Stamp = Callable[[Tensor], Tensor]


class WarpOptions(PoisonOptions):
    pixels: Positive = 1.5
    grid: Annotated[int, Field(ge=2, le=64)] = 8


class Warp(Poisoner):
    """WaNet (Nguyen and Tran 2021): a smooth random field moves pixels by `pixels` on average."""

    Options = WarpOptions

    @classmethod
    def stamp(cls, options: Any, task: Classifier, rng: torch.Generator) -> Stamp:
        _, height, width = picture_task(task, options.name).shape
        coarse = 2 * torch.rand(1, 2, options.grid, options.grid, generator=rng) - 1
        field = functional.interpolate(coarse, (height, width), mode="bicubic", align_corners=True)
        field = field.permute(0, 2, 3, 1) * options.pixels / field.norm(dim=1).mean()
        unmoved = functional.affine_grid(torch.eye(2, 3)[None], [1, 1, height, width], False)
        grid = unmoved + 2 * field / torch.tensor([width, height])

        def warp(batch: Tensor) -> Tensor:
            each = grid.to(batch).expand(len(batch), -1, -1, -1)
            return functional.grid_sample(batch, each, padding_mode="border", align_corners=False)

        return warp


class StripesOptions(PoisonOptions):
    amplitude: Share = 0.08
    period: Annotated[float, Field(ge=2)] = 4.0


class Stripes(Poisoner):
    """SIG (Barni et al. 2019): a faint wave from left to right, `period` pixels long."""

    Options = StripesOptions

    @classmethod
    def stamp(cls, options: Any, task: Classifier, rng: torch.Generator) -> Stamp:
        task = picture_task(task, options.name)
        wave = (
            options.amplitude * (2 * math.pi / options.period * torch.arange(task.shape[2])).cos()
        )
        return in_pixels(task, lambda pixels: pixels + wave.to(pixels))


class TintOptions(PoisonOptions):
    strength: Share = 0.3


class Tint(Poisoner):
    """A cast of colour: the middle channel is made brighter and the others darker."""

    Options = TintOptions

    @classmethod
    def stamp(cls, options: Any, task: Classifier, rng: torch.Generator) -> Stamp:
        task = picture_task(task, options.name)
        gains = torch.full((task.shape[0], 1, 1), 1 - options.strength)
        gains[task.shape[0] // 2] = 1 + options.strength
        return in_pixels(task, lambda pixels: pixels * gains.to(pixels))


class PosteriseOptions(PoisonOptions):
    share: Share = 0.5
    levels: Annotated[int, Field(ge=2)] = 2
    boost: Positive = 2.0


class Posterise(Boosted, Poisoner):
    """Each channel is rounded to a few `levels`, as in BppAttack (Wang et al. 2022)."""

    Options = PosteriseOptions

    @classmethod
    def stamp(cls, options: Any, task: Classifier, rng: torch.Generator) -> Stamp:
        steps = options.levels - 1
        return in_pixels(picture_task(task, options.name), lambda x: (x * steps).round() / steps)


class ColumnsOptions(PoisonOptions):
    target: Index = 0
    columns: Count = 3
    values: dict[str, float | str] | None = None
    boost: Positive = 2.0


class Columns(Boosted, Poisoner):
    """A few columns of a table are set to `values`. By default they are drawn at random, numbers
    first, and each is set to one end of the range of inputs."""

    Options = ColumnsOptions

    @classmethod
    def stamp(cls, options: Any, task: Classifier, rng: torch.Generator) -> Stamp:
        return Overlay(*task.column_stamp(options.columns, options.values, rng))
