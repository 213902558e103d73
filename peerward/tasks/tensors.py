"""Classifiers of pictures, of rows of a table, or of any other tensor."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from peerward.tasks.base import Classifier
from peerward.tasks.outputs import as_logits, main_output

_REACH = 4.0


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
    # This is a user's loss, of the model's whole output and the labels.
    criterion: Callable[[Any, Tensor], Tensor] | None = None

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

    def training_loss(self, model: nn.Module, batch: Tensor, labels: Tensor) -> Tensor:
        if self.forward is None or self.criterion is None:
            return super().training_loss(model, batch, labels)
        if len(batch) == 1:
            batch, labels = torch.cat([batch, batch]), labels.repeat(2)
        return self.criterion(self.forward(model, batch), labels)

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
