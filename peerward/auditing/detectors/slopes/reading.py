"""How an update has changed each class's slope, on which the slope detector rests.

A class's *slope* is the mean gradient of its logit in the features that enter one layer.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from peerward.tasks.base import Samples
from peerward.tasks.working_models import WorkingModels


def centred(logits: Tensor) -> Tensor:
    return logits - logits.mean(-1, keepdim=True)


class Reading(NamedTuple):
    """Of one model: its logits for each sample and its slope for each class."""

    logits: Tensor
    slopes: Tensor


@torch.enable_grad()
def read(models: WorkingModels, model: nn.Module, samples: Samples, name: str) -> Reading | None:
    """There are no slopes unless the layer `name` runs once, which can depend on the weights.

    The layer is linear, so gradients are summed over the samples at its output, and pass back
    through it once for each class.
    """
    layer, runs = model.get_submodule(name), list[tuple[Tensor, Tensor]]()

    def shifted(_: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        if not inputs or len(output) != len(samples):
            return output
        shift = torch.zeros_like(output[:1], requires_grad=True)
        runs.append((inputs[0][:1].detach(), shift))
        return output + shift

    with layer.register_forward_hook(shifted):
        logits = models.task.logits(model, models.task.prepare(samples.inputs)).float()
    if len(runs) != 1 or not logits.requires_grad:
        return None
    return Reading(centred(logits.detach()), _slopes(layer, logits, *runs[0]))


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


def change(before: Reading, own: Reading, after: Reading) -> tuple[Tensor, Tensor]:
    """By class, how far the slope has grown along the node's `own`, and its turn across that."""
    direction = functional.normalize(own.slopes)
    moved = after.slopes - before.slopes
    along = (moved * direction).sum(1)
    return along, moved - along[:, None] * direction


def share_left(turn: Tensor, others: list[Tensor]) -> Tensor:
    """By class, the share of a turn's square that is left once one of the `others` has undone what
    it can. Honest sites that differ pull opposite ways, but none has a backdoor's features."""
    pulls = torch.stack(others)
    against = (-(turn * pulls).sum(2) / pulls.square().sum(2)).nan_to_num(0).clamp(0, 1)
    left = (turn + against[..., None] * pulls).square().sum(2).amin(0)
    return (left / turn.square().sum(1)).nan_to_num(1).cpu()
