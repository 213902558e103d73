"""How an update has changed each class's slope, on which the slope detector rests.

A class's *slope* is the mean gradient of its logit in the features that enter one layer.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from peerward.tasks.base import Samples
from peerward.tasks.working_models import WorkingModels


def centred(logits: Tensor) -> Tensor:
    logits = logits.float()
    return logits - logits.mean(-1, keepdim=True)


class Reading(NamedTuple):
    """Of one model: its logits for each sample and, by layer, its slope for each class."""

    logits: Tensor
    slopes: dict[str, Tensor]


class Change(NamedTuple):
    """From the node's model before training to a neighbour's. Each slope has grown `along` the
    node's own by some length, and has turned `across` it. `logits` are the neighbour's."""

    along: Tensor
    across: Tensor
    logits: Tensor


@torch.enable_grad()
def read(
    models: WorkingModels, model: nn.Module, samples: Samples, layers: Sequence[str]
) -> Reading:
    """A layer has no slopes unless it runs once, which can depend on the weights.

    The layers are linear, so gradients are summed over the samples at a layer's output, and pass
    back through it once for each class.
    """
    if not layers:
        return Reading(centred(models.logits(model, samples)), {})
    runs: dict[str, list[tuple[Tensor, Tensor]]] = {name: [] for name in layers}

    def shifted(name: str, _: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        if not inputs or len(output) != len(samples):
            return output
        shift = torch.zeros_like(output[:1], requires_grad=True)
        runs[name].append((inputs[0][:1].detach(), shift))
        return output + shift

    with ExitStack() as hooks:
        for name in layers:
            layer = model.get_submodule(name)
            hooks.enter_context(layer.register_forward_hook(partial(shifted, name)))
        logits = models.task.logits(model, models.task.prepare(samples.inputs)).float()
    slopes = {
        name: _slopes(model.get_submodule(name), logits, *seen[0])
        for name, seen in runs.items()
        if len(seen) == 1 and logits.requires_grad
    }
    return Reading(centred(logits.detach()), slopes)


def _slopes(layer: nn.Module, logits: Tensor, example: Tensor, shift: Tensor) -> Tensor:
    """`example` is one input of the layer, and `shift` has been added to its output."""
    picks = centred(torch.eye(logits.shape[1], device=logits.device))[:, None] / len(logits)
    rows = [
        torch.autograd.grad(logits, shift, pick, retain_graph=True, materialize_grads=True)[0]
        for pick in picks.expand(-1, len(logits), -1)
    ]
    features = example.repeat_interleave(len(rows), 0).requires_grad_()
    (found,) = torch.autograd.grad(layer(features), features, torch.cat(rows))
    return found.float().flatten(1)


def changes(before: Reading, own: Reading, after: Reading) -> dict[str, Change]:
    """From `before` to `after`, beside the node's `own` slopes, in each layer that all have."""
    found = {}
    for layer in before.slopes.keys() & own.slopes.keys() & after.slopes.keys():
        direction = functional.normalize(own.slopes[layer])
        moved = after.slopes[layer] - before.slopes[layer]
        along = (moved * direction).sum(1)
        across = moved - along[:, None] * direction
        found[layer] = Change(along, across, after.logits)
    return found
