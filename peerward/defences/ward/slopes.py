"""The slope test, which finds a backdoor without finding its trigger.

A class's *slope* is the mean gradient of its logit in the features that enter the model's
second-last layer. Honest training on a class lengthens its slope, and tells the class better from
the others. A backdoor has to turn the slope of its target toward features that do neither. The
neighbour's other classes show how far honest training turns a slope.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from peerward.defences.ward import calibration
from peerward.defences.ward.contrast import centred
from peerward.tasks.base import Samples
from peerward.tasks.working_models import WorkingModels

# One class is compared with the others, which takes several. Each costs a backward pass.
_CLASSES = range(8, 129)
# An honest site that is rich in a class turns its slope too. So these shares of the slope's
# lengthening, and of the class's better separation, are put down to honest training.
_BY_LENGTH, _BY_SEPARATION = 0.5, 0.2
# Separation cannot be seen for a class that the node lacks, so this share of its excess counts.
_UNSEEN = 0.5
# Turns are in units of the median class's. Another class counts as honest only up to the first of
# these, or a second backdoor could serve as a decoy. The second is the noise of the measurement.
_MOST_HONEST, _NOISE = 2.0, 0.15


class Reading(NamedTuple):
    """Of one model: its slopes with a row for each class, and its logits for each sample."""

    slopes: Tensor
    logits: Tensor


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
        logits = centred(models.task.logits(model, models.task.prepare(samples.inputs)))
    if len(seen) != 1 or not logits.requires_grad:
        return None
    ((example, shift),) = seen
    rows = [
        torch.autograd.grad(logit, shift, retain_graph=True, materialize_grads=True)[0]
        for logit in logits.mean(0)
    ]
    features = example.repeat_interleave(len(rows), 0).requires_grad_()
    (found,) = torch.autograd.grad(layer(features), features, torch.cat(rows))
    return Reading(found.float().flatten(1), logits.detach())


class SlopeTest:
    """One round's test, from the node's model before and after its training."""

    def __init__(
        self,
        of: Callable[[Tensor], Reading | None],
        before: Reading,
        own: Reading,
        labels: Tensor,
        rare: Sequence[int] = (),
    ) -> None:
        self._rare = list(rare)
        self._read, self._before, self._direction = of, before, functional.normalize(own.slopes)
        self._members = functional.one_hot(labels, len(own.slopes)).float()

    @classmethod
    def of(
        cls,
        models: WorkingModels,
        samples: Samples,
        start: Tensor,
        own: Tensor,
        rare: Sequence[int],
    ) -> "SlopeTest | None":
        """None for a model or a number of classes that the test does not suit."""
        name = models.task.classes in _CLASSES and second_last_layer(models, start, samples)
        if not name:
            return None
        measure = partial(read, models, samples=samples, name=name)
        before, after = measure(start), measure(own)
        return cls(measure, before, after, samples.labels, rare) if before and after else None

    def _turns(self, after: Reading) -> Tensor:
        """By class, the turn that honest training does not explain."""
        change = after.slopes - self._before.slopes
        along = (change * self._direction).sum(1)
        across = (change - along[:, None] * self._direction).norm(dim=1)
        turns = (across - _BY_LENGTH * along.relu()) / across.median()
        rise, counts = after.logits - self._before.logits, self._members.sum(0)
        separation = ((self._members * rise).sum(0) / counts - rise.mean(0)) / rise.std(0).median()
        seen, unseen = turns - _BY_SEPARATION * separation.relu(), 1 + _UNSEEN * (turns - 1)
        turns = torch.where(counts > 0, seen, unseen).nan_to_num(0, 0, 0).relu().cpu()
        turns[self._rare] = turns.median()
        return turns

    def guilt(self, suspect: Tensor, record: dict[str, Any], rate: float) -> tuple[float, int]:
        """The guilt, and the class that turned most. `record` holds the running mean."""
        found = self._read(suspect)
        if found is None:  # Which layers run can depend on the weights.
            return 0.0, 0
        total = self._turns(found) + calibration.KEPT * torch.tensor(record.get("turns", 0.0))
        record["turns"] = total.tolist()
        record["rounds"] = 1 + calibration.KEPT * record.get("rounds", 0.0)
        turns, classes = (total / record["rounds"]).sort(descending=True, stable=True)
        others = turns[1:].clamp(max=_MOST_HONEST).tolist()
        # Any class could have come first, so they share the rate.
        guilt = calibration.guilt(float(turns[0]), others, rate / len(turns), _NOISE)
        return guilt, int(classes[0])
