"""Tells a classifier's loss from others that read class-like fields, such as a survival loss."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from peerward.tasks.batches import Path, map_tensors, tensors_of
from peerward.tasks.outputs import main_output

Loss = Callable[[nn.Module, Any], Any]
# These are the outputs of a model that is sure of a class: for the other classes, and for that one.
_SURE_LOGITS, _SURE_PROBABILITIES = (-10.0, 10.0), (0.001, 0.999)


@torch.no_grad()
def is_for_classes(loss: Loss, model: nn.Module, batch: Any, label: Path, logits: Tensor) -> bool:
    """Whether the loss is cross-entropy, or is much lower for right answers than for wrong ones."""
    labels = tensors_of(batch)[label].flatten().long()
    try:
        value = torch.as_tensor(loss(model, batch)).float().reshape(())
        if torch.isclose(value, functional.cross_entropy(logits, labels), rtol=1e-4):
            return True
        return all(_rewards(loss, model, batch, label, wanted) for wanted in (0, 1))
    except Exception:  # It takes no such outputs, or the model takes no hook.
        return False


def _rewards(loss: Loss, model: nn.Module, batch: Any, label: Path, wanted: int) -> bool:
    """Every sample gets the label `wanted`, and the model the same sure answer for all of them. A
    loss that ranks samples against each other then cannot tell the two answers apart, and one for a
    quantity finds both far off."""
    alike = map_tensors(
        lambda path, old: torch.full_like(old, wanted) if path == label else old, batch
    )
    count = tensors_of(batch)[label].numel()
    right, wrong, undecided = (
        _loss_with(loss, model, alike, count, answer) for answer in (wanted, 1 - wanted, None)
    )
    return right < wrong - 1e-3 * abs(wrong) and right <= (undecided + wrong) / 2


def _loss_with(loss: Loss, model: nn.Module, batch: Any, count: int, answer: int | None) -> float:
    """With the model's predictions replaced by a sure `answer`, or by none."""

    def replace(_module: nn.Module, _inputs: Any, output: Any) -> Any:
        old = main_output(output)
        rows = old.reshape(count, -1)
        totals = rows.float().sum(1)
        is_whole = rows.shape[1] == 1 or torch.allclose(totals, torch.ones_like(totals), atol=0.02)
        are_probabilities = is_whole and bool(((rows >= 0) & (rows <= 1)).all())
        low, high = _SURE_PROBABILITIES if are_probabilities else _SURE_LOGITS
        new = torch.full_like(rows, (low + high) / 2 if answer is None else low)
        if answer is not None and (answer or rows.shape[1] > 1):
            new[:, min(answer, rows.shape[1] - 1)] = high
        return map_tensors(lambda _, each: new.view_as(old) if each is old else each, output)

    with model.register_forward_hook(replace):
        return float(loss(model, batch))
