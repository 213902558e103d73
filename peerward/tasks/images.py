"""Classifiers of pictures, or of any other float tensor, and their probes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor, nn

from peerward.tasks.base import Task
from peerward.tasks.heads import Head

_PROBE_VALUE = 3.0
_SMOOTHING_DRAWS = 16
_SMOOTHING_SIGMA = 0.5


@dataclass(frozen=True, eq=False)
class ImageTask(Task):
    """`mean` and `deviation` are per channel, in units where black is 0 and white is 1.

    Inputs are stored as bytes and normalised by them, or stored as floats, already normalised.
    """

    model: Callable[[], nn.Module]
    shape: tuple[int, ...]
    classes: int
    mean: tuple[float, ...]
    deviation: tuple[float, ...]
    class_names: tuple[str, ...] = ()
    criterion: Callable[[Tensor, Tensor], Tensor] | None = None
    channels_last: bool = True
    kappa = 2.0

    @property
    def pictures(self) -> bool:
        return len(self.shape) == 3

    def build_model(self) -> nn.Module:
        model = self.model()
        if self.channels_last:
            model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        return model

    def prepare(self, inputs: Tensor) -> Tensor:
        if inputs.dtype != torch.uint8:
            return inputs.clone()
        scale, shift = _affine(self, inputs.device)
        return (inputs * (scale / 255)).add_(shift)

    def normalise(self, pixels: Tensor) -> Tensor:
        """Values from 0 to 1 as the model sees them."""
        scale, shift = _affine(self, pixels.device)
        return pixels * scale + shift

    def choose(self, rows: Tensor, marked: Tensor, plain: Tensor) -> Tensor:
        return torch.where(rows.view(-1, *[1] * len(self.shape)), marked, plain)

    def logits(self, model: nn.Module, batch: Tensor) -> Tensor:
        if self.channels_last:
            batch = batch.contiguous(memory_format=torch.channels_last)
        return model(batch.to(next(model.parameters()).dtype))

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        return (self.criterion or super().loss)(logits, labels)

    def probes(self, rng: torch.Generator, device: torch.device) -> Tensor:
        """A checkerboard, sign noise and flat channels of unlike signs, and their negations."""

        def along(axis: int) -> Tensor:
            return torch.arange(self.shape[axis]).view(-1, *[1] * (len(self.shape) - 1 - axis))

        phase, odd = torch.randint(6, (2,), generator=rng)
        squares = sum(map(along, range(len(self.shape))[-2:]), phase) % 2
        channels = (along(0) + odd) % 3 == 0
        noise = torch.randint(2, self.shape, generator=rng)
        bits = torch.stack([p.expand(self.shape).float() for p in (squares, noise, channels)])
        probes = (1 - 2 * bits) * _PROBE_VALUE
        return torch.cat([probes, -probes]).to(device)

    def smoothed(
        self, model: nn.Module, own: Tensor, rng: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        probe = torch.randn(1, *self.shape, generator=rng).to(own.device)
        with Head(model) as head:
            clean = self.logits(model, probe)
        features = head.features
        noise = torch.randn(_SMOOTHING_DRAWS, *features.shape[1:], generator=rng)
        noisy = head.layer(features + _SMOOTHING_SIGMA * noise.to(features))
        if noisy.shape[1:] != clean.shape[1:]:  # A convolutional head, pooled afterwards.
            noisy = noisy.flatten(2).mean(2)
        return clean, noisy

    def hidden(self, model: nn.Module, batch: Tensor) -> Tensor:
        with Head(model) as head:
            self.logits(model, batch)
        return head.hidden

    def agreement(self) -> dict[str, str]:
        return {
            "task.classes": ",".join(self.class_names) or str(self.classes),
            "task.input": "x".join(map(str, self.shape)),
        }


@cache
def _affine(task: ImageTask, device: torch.device) -> tuple[Tensor, Tensor]:
    shape = (-1, *[1] * (len(task.shape) - 1))
    scale = 1 / torch.tensor(task.deviation, device=device).view(shape)
    return scale, -torch.tensor(task.mean, device=device).view(shape) * scale
