"""Finds the predictions in whatever a model returns."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from peerward.core.errors import InputError

_NAMES = ("logits", "out", "output", "outputs", "scores", "pred", "prediction", "predictions")


def main_output(output: Any) -> Tensor:
    """A tensor itself, the one under a usual name such as `logits`, or else the first."""
    if isinstance(output, Tensor):
        return output
    named = output if isinstance(output, Mapping) else {n: getattr(output, n, None) for n in _NAMES}
    rest = output if isinstance(output, list | tuple) else named.values()
    for value in (*map(named.get, _NAMES), *rest):
        if isinstance(value, Tensor) and value.ndim:
            return value
    raise InputError(
        f"The model returns a {type(output).__name__} with no predictions in it. Return a tensor, "
        "a tuple that starts with one, or a dict with 'logits'."
    )


def as_logits(output: Any, count: int) -> Tensor:
    """One row for each of `count` samples. A single logit z stands for the pair (0, z)."""
    logits = main_output(output)
    if logits.numel() == count:
        return torch.cat([logits.new_zeros(count, 1), logits.reshape(count, 1)], dim=1)
    return logits.flatten(1) if logits.shape[2:].numel() == 1 and logits.ndim > 2 else logits
