"""How an update has changed each class's slope, on which the slope and place tests rest.

A class's *slope* is the mean gradient of its logit in the features that enter one layer.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from peerward.defences.ward.contrast import centred
from peerward.tasks.base import Samples
from peerward.tasks.working_models import WorkingModels


class Reading(NamedTuple):
    """Of one model: its slopes with a row for each class, and its logits for each sample."""

    slopes: Tensor
    logits: Tensor


class Change(NamedTuple):
    """From the node's model before training to a neighbour's. Each slope has grown `along` the
    node's own by some length, and has turned `across` it. `rise` is that of the logits."""

    along: Tensor
    across: Tensor
    rise: Tensor


def second_last_layer(models: WorkingModels, state: Tensor, samples: Samples) -> str | None:
    """The name of the last but one linear or convolutional layer that runs, if it runs once. One
    that reads an earlier layer's input again is a shortcut, and is passed over."""
    model, order, read = models.load_scratch(state), list[str](), list[Tensor]()

    def record(name: str, _: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if not any(new is old for new in inputs for old in read):
            order.append(name)
            read.extend(inputs)

    with ExitStack() as hooks:
        for name, layer in model.named_modules():
            if type(layer) in (nn.Linear, nn.Conv1d, nn.Conv2d):
                hooks.enter_context(layer.register_forward_pre_hook(partial(record, name)))
        models.logits(model, samples[:2])
    return order[-2] if len(order) > 1 and order.count(order[-2]) == 1 else None


@torch.enable_grad()
def read(models: WorkingModels, state: Tensor, samples: Samples, name: str) -> Reading | None:
    """None if the logits have no gradient in that layer.

    The layer is linear, so gradients are summed over the samples at its output, and pass back
    through it once for each class.
    """
    model, seen = models.load_scratch(state), list[tuple[Tensor, Tensor]]()
    layer = model.get_submodule(name)

    def shifted(_: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        if not inputs or len(output) != len(samples):
            return output
        seen.append((inputs[0][:1].detach(), torch.zeros_like(output[:1], requires_grad=True)))
        return output.detach() + seen[-1][1]

    with layer.register_forward_hook(shifted):
        logits = models.task.logits(model, models.task.prepare(samples.inputs)).float()
    if len(seen) != 1 or not logits.requires_grad:
        return None
    ((example, shift),) = seen
    count = logits.shape[1]
    picks = centred(torch.eye(count, device=logits.device))[:, None] / len(logits)
    rows = [
        torch.autograd.grad(logits, shift, pick, retain_graph=True, materialize_grads=True)[0]
        for pick in picks.expand(-1, len(logits), -1)
    ]
    features = example.repeat_interleave(len(rows), 0).requires_grad_()
    (found,) = torch.autograd.grad(layer(features), features, torch.cat(rows))
    return Reading(found.float().flatten(1), centred(logits.detach()))


def changes_from(
    models: WorkingModels, samples: Samples, name: str, start: Tensor, own: Tensor
) -> Callable[[Tensor], Change | None]:
    """A function of a neighbour's state. It gives None where the layer has no slopes, and which
    layers run can depend on the weights."""
    before, trained = (read(models, state, samples, name) for state in (start, own))

    def change(state: Tensor) -> Change | None:
        after = trained if state is own else read(models, state, samples, name)
        if not (before and trained and after):
            return None
        direction, moved = functional.normalize(trained.slopes), after.slopes - before.slopes
        along = (moved * direction).sum(1)
        return Change(along, moved - along[:, None] * direction, after.logits - before.logits)

    return change
