"""Classifiers of pictures, of rows of a table, or of any other tensor."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from peerward.core.errors import InputError
from peerward.tasks.base import Classifier
from peerward.tasks.heads import Head
from peerward.tasks.outputs import as_logits, main_output

_REACH = 4.0
# These are the active-auditing paper's: the size of a probe's values, and its noisy draws.
_VALUE, _DRAWS, _SIGMA = 3.0, 16, 0.5


def extremes_of(inputs: Tensor, so_far: Tensor | None = None) -> Tensor:
    """Two rows, with the least and the greatest value of each channel or column."""
    by_channel = inputs.detach().reshape(len(inputs), inputs.shape[1:2].numel(), -1).float()
    low, high = by_channel.amin((0, 2)).cpu(), by_channel.amax((0, 2)).cpu()
    if so_far is not None:
        low, high = low.minimum(so_far[0]), high.maximum(so_far[1])
    return torch.stack([low, high])


@dataclass(frozen=True, eq=False)
class TensorClassifier(Classifier):
    """`mean` and `deviation` are per channel, in units where black is 0 and white is 1.

    Pictures that peerward has read are stored as bytes and normalised by them. A user's inputs are
    stored as the model takes them, and `forward` runs the model on those.
    """

    shape: tuple[int, ...]
    classes: int
    mean: tuple[float, ...]
    deviation: tuple[float, ...]
    class_names: tuple[str, ...] = ()
    forward: Callable[[nn.Module, Tensor], Any] | None = None
    smoothing_decay = 2.0

    @classmethod
    def within(
        cls, extremes: Tensor, shape: tuple[int, ...], classes: int, **rest: Any
    ) -> "TensorClassifier":
        """For a user's inputs. Triggers stay within their range, as if its least value were black.

        One column of large values must not set the range for the others, so no channel's range
        reaches further past its own values than a few times the usual span.
        """
        lows, highs = extremes.double()
        reach = _REACH * (highs - lows).clamp(min=(highs - lows).median())
        reach = reach.where(reach > 0, torch.inf)
        lows, highs = (lows - reach).clamp(min=lows.min()), (highs + reach).clamp(max=highs.max())
        spans = (highs - lows).where(highs > lows, 1.0)
        return cls(
            shape, classes, tuple((-lows / spans).tolist()), tuple((1 / spans).tolist()), **rest
        )

    @property
    def pictures(self) -> bool:
        return len(self.shape) == 3

    @property
    def is_number(self) -> Tensor:
        """Which inputs hold quantities, and not the flags of categories."""
        return torch.ones(self.shape, dtype=torch.bool)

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
        if self.forward is None:
            return main_output(model(batch.contiguous(memory_format=torch.channels_last)))
        if len(batch) == 1:
            # A model that calls `squeeze()` would lose the batch dimension of a single sample.
            return self.logits(model, torch.cat([batch, batch]))[:1]
        with _KeepGradient(batch) if batch.requires_grad else nullcontext():
            return as_logits(self.forward(model, batch), len(batch))

    def unnatural_inputs(self, rng: torch.Generator, device: torch.device) -> Tensor:
        """A checkerboard, sign noise and flat channels of unlike signs, and their negations."""
        shape = self.shape

        def along(axis: int) -> Tensor:
            return torch.arange(shape[axis]).view(-1, *[1] * (len(shape) - 1 - axis))

        phase, odd = torch.randint(6, (2,), generator=rng)
        squares = sum(map(along, range(len(shape))[-2:]), phase) % 2
        channels = (along(0) + odd) % 3 == 0
        noise = torch.randint(2, shape, generator=rng)
        bits = torch.stack([p.expand(shape).float() for p in (squares, noise, channels)])
        probes = (1 - 2 * bits) * _VALUE
        return torch.cat([probes, -probes]).to(device)

    def smoothed(
        self, model: nn.Module, own: Tensor, rng: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        """The probe is Gaussian, and the noise is added to the last hidden layer."""
        probe = torch.randn(1, *self.shape, generator=rng).to(own.device)
        with Head(model) as head:
            clean = self.logits(model, probe)
        features = head.features[:1]
        noise = torch.randn(_DRAWS, *features.shape[1:], generator=rng)
        noisy = head.layer(features + _SIGMA * noise.to(features))
        if noisy.ndim > 2:
            # The last layer is a convolution, whose output the model pools afterwards.
            noisy = noisy.flatten(2).mean(2)
        return clean, as_logits(noisy, _DRAWS)

    def column_stamp(
        self, count: int, given: Mapping[str, float | str] | None, rng: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        """Inputs are drawn at random, numbers first, and each is set to one end of its range."""
        if len(self.shape) != 1:
            return super().column_stamp(count, given, rng)
        if given:
            raise InputError("attack.values names columns, which only the task 'table' has.")
        mask, order = torch.zeros(self.shape), torch.randperm(self.shape[0], generator=rng)
        pattern = self.normalise(torch.randint(2, self.shape, generator=rng).float())
        mask[order[(~self.is_number[order]).argsort(stable=True)][:count]] = 1
        return mask, pattern

    def agreement(self) -> dict[str, str]:
        return super().agreement() | {"task.input": "x".join(map(str, self.shape))}


class _KeepGradient(torch.overrides.TorchFunctionMode):
    """Follows a batch through the parts of a model that run under `no_grad`, such as a frozen
    body, since a search for triggers needs the gradient with respect to the inputs."""

    def __init__(self, batch: Tensor) -> None:
        super().__init__()
        self._batch = batch

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.is_grad_enabled() or not any(map(self._is_derived, args)):
            return func(*args, **kwargs or {})
        with torch.enable_grad():
            return func(*args, **kwargs or {})

    def _is_derived(self, value: Any) -> bool:
        if isinstance(value, list | tuple):
            return any(map(self._is_derived, value))
        return isinstance(value, Tensor) and (value is self._batch or value.grad_fn is not None)


@cache
def _affine(task: TensorClassifier, device: torch.device) -> tuple[Tensor, Tensor]:
    shape = (-1, *[1] * (len(task.shape) - 1))
    scale = 1 / torch.tensor(task.deviation, device=device).view(shape)
    return scale, -torch.tensor(task.mean, device=device).view(shape) * scale
