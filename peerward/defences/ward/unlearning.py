"""Takes triggers out of the mixed model, with nothing but the node's audit samples."""

from collections.abc import Sequence
from itertools import cycle

import torch
from torch import Tensor

from peerward.defences.ward.contrast import Trigger, centred
from peerward.defences.ward.short_training import divergence, unless_overflowed
from peerward.tasks.base import Samples
from peerward.tasks.working_models import WorkingModels

# Half of a batch carries the trigger, and the other half keeps the plain answers in place.
_HALF_BATCH = 16
# Keeping the plain answers weighs this many times as much as unlearning.
_KEEPING = 3.0
# The steps add up to this share of the length of the node's own update.
_REACH = 0.4
# Answers are softened, as in distillation. A sure answer would hide changes in the other logits.
_TEMPERATURE = 2.0
# A repair is dropped if it changes the plain logits by this share of their variance.
_MOST_CHANGE = 0.25


def unlearn(
    models: WorkingModels,
    data: Samples,
    mixed: Tensor,
    triggers: Sequence[Trigger],
    steps: int,
    length: float,
    rng: torch.Generator,
) -> Tensor:
    """Trains the model to give a sample, stamped or plain, the answer that it now gives it plain.

    `length` is that of the node's own update, so no learning rate has to be known. The steps follow
    the bare gradient and shrink to nothing. Adam would move every weight, and cost accuracy.
    """
    task, model, before = models.task, models.load(mixed), models.load_scratch(mixed)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    # Half precision would lose the small steps.
    exact = [weight.detach().to(mixed.dtype) for weight in weights]
    pools = {t: data if t.source is None else data[data.labels == t.source] for t in triggers}
    marked = torch.arange(2 * _HALF_BATCH, device=mixed.device) < _HALF_BATCH
    for left, trigger in zip(range(steps, 0, -1), cycle(t for t in pools if len(pools[t]))):
        halves = [pool[_rows(pool, rng)] for pool in (pools[trigger], data)]
        plain = task.prepare(Samples.joined(halves).inputs)
        with torch.no_grad():
            wanted = task.logits(before, plain) / _TEMPERATURE
        found = task.logits(model, task.choose(marked, trigger(plain), plain)) / _TEMPERATURE
        unlearnt, kept = map(divergence, found.chunk(2), wanted.chunk(2))
        loss = unlearnt + _KEEPING * kept
        slopes = torch.autograd.grad(loss, weights, materialize_grads=True)
        norm = torch.stack([slope.float().norm() for slope in slopes]).norm().clamp(min=1e-12)
        stride = _REACH * length * 2 * left / (steps * (steps + 1))
        with torch.no_grad():
            for weight, value, slope in zip(weights, exact, slopes, strict=True):
                weight.copy_(value.sub_(slope.to(value) * (stride / norm)))
    # An update that is long for being noisy, as under privacy, makes the steps too long. And a
    # model that knows little loses a trigger most easily by ignoring its input altogether.
    samples = data.draw(2 * _HALF_BATCH, rng)
    now, was = (centred(models.logits(each, samples)) for each in (model, before))
    is_intact = (now - was).var(0).sum() < _MOST_CHANGE * was.var(0).sum()
    return unless_overflowed(models, model, mixed) if is_intact else mixed


def _rows(pool: Samples, rng: torch.Generator) -> Tensor:
    return torch.randint(len(pool), (_HALF_BATCH,), generator=rng)
