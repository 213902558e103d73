"""The slope test, which finds a backdoor without finding its trigger.

A class's *slope* is the mean gradient of its logit in the features that enter the model's
second-last layer. Honest training on a class mostly lengthens its slope. A backdoor has to turn
the slope of its target class toward features that have nothing to do with that class.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from peerward.defences.ward.contrast import centred
from peerward.tasks.base import Samples
from peerward.tasks.working_models import WorkingModels

# One class is compared with the others, which takes several. Each costs a backward pass.
_CLASSES = range(8, 129)
# Turning is put down to honest training up to this share of the lengthening beside it. An honest
# site that is rich in one class would otherwise look like an attacker.
_EXPLAINED = 0.5
# A backdoor turns the same class in every round and noise does not, so rounds are averaged.
_KEPT = 0.7
# On skewed data many classes turn, so the class that turned most is compared with the runner-up.
# That counts only up to this much, or a second backdoor could serve as a decoy.
_MOST_RUNNER_UP = 1.6
# Honest neighbours stay under 1.3 on even data, and under 1.9 on skewed data.
_THRESHOLD, _SKEWED_THRESHOLD = 1.55, 2.1


def second_last_layer(models: WorkingModels, state: Tensor, samples: Samples) -> str | None:
    """The name of the last but one linear or convolutional layer that runs, if it runs once."""
    model, order = models.load_scratch(state), list[str]()
    with ExitStack() as hooks:
        for name, layer in model.named_modules():
            if type(layer) in (nn.Linear, nn.Conv1d, nn.Conv2d):
                record = partial(lambda name, *_: order.append(name), name)
                hooks.enter_context(layer.register_forward_hook(record))
        models.logits(model, samples[:2])
    return order[-2] if len(order) > 1 and order.count(order[-2]) == 1 else None


@torch.enable_grad()
def slopes(models: WorkingModels, state: Tensor, samples: Samples, name: str) -> Tensor | None:
    """A row for each class, or None if the logits have no gradient in that layer.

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
        logits = centred(models.task.logits(model, models.task.prepare(samples.inputs))).mean(0)
    if len(seen) != 1 or not logits.requires_grad:
        return None
    ((example, shift),) = seen
    rows = [
        torch.autograd.grad(logit, shift, retain_graph=True, materialize_grads=True)[0]
        for logit in logits
    ]
    features = example.repeat_interleave(len(rows), 0).requires_grad_()
    (found,) = torch.autograd.grad(layer(features), features, torch.cat(rows))
    return found.float().flatten(1).nan_to_num(0, 0, 0)


class SlopeTest:
    """One round's test, from the slopes of the node's model before and after its training."""

    def __init__(self, of: Callable[[Tensor], Tensor | None], before: Tensor, own: Tensor) -> None:
        self._slopes_of, self._before, self._direction = of, before, functional.normalize(own)
        self._own_turn = self._turn(own).clamp(min=1)

    @classmethod
    def of(
        cls, models: WorkingModels, samples: Samples, start: Tensor, own: Tensor
    ) -> "SlopeTest | None":
        """None for a model or a number of classes that the test does not suit."""
        name = models.task.classes in _CLASSES and second_last_layer(models, start, samples)
        if not name:
            return None
        measure = partial(slopes, models, samples=samples, name=name)
        before, after = measure(start), measure(own)
        return None if before is None or after is None else cls(measure, before, after)

    def _turn(self, after: Tensor) -> Tensor:
        """By class, in units of the median class."""
        change = after - self._before
        along = (change * self._direction).sum(1)
        across = (change - along[:, None] * self._direction).norm(dim=1)
        return (across - _EXPLAINED * along.relu()).relu() / across.median().clamp(min=1e-12)

    def score(
        self, suspect: Tensor, skewed: bool, record: dict[str, Any], caution: float
    ) -> tuple[float, int]:
        """The score, which is a finding above 1, and its class. `record` holds the running mean."""
        found = self._slopes_of(suspect)
        if found is None:  # Which layers run can depend on the weights.
            return 0.0, 0
        turn = (self._turn(found) / self._own_turn).nan_to_num(0, 0, 0).cpu()
        total = turn + _KEPT * torch.tensor(record.get("turns", 0.0))
        record["turns"], record["rounds"] = total.tolist(), 1 + _KEPT * record.get("rounds", 0.0)
        (first, second), classes = (total / record["rounds"]).topk(2)
        threshold = (_SKEWED_THRESHOLD if skewed else _THRESHOLD) ** caution
        return float(first / second.clamp(1, _MOST_RUNNER_UP)) / threshold, int(classes[0])
