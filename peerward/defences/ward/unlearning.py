"""Takes a proven trigger out of the mixed model, with nothing but the node's audit samples."""

from collections.abc import Sequence
from itertools import cycle, islice

import torch
from torch import Tensor, nn

from peerward.defences.ward.contrast import Trigger
from peerward.defences.ward.short_training import divergence, sized_optimiser, unless_overflowed
from peerward.tasks.base import Samples
from peerward.tasks.working_models import WorkingModels

# After each burst of steps it goes on only with the triggers that still work.
_BURSTS, _STEPS, _BATCH, _TRIAL_SAMPLES = 6, 4, 32, 128
# Keeping the plain answers weighs this many times as much as unlearning.
_KEEPING = 30.0
# A searched trigger turns a few samples in a clean model too, and unlearning that costs accuracy.
_TAKEN_IN = 0.05


def unlearn(
    models: WorkingModels,
    data: Samples,
    mixed: Tensor,
    triggers: Sequence[Trigger],
    step: float,
    rng: torch.Generator,
) -> Tensor:
    """Trains the model to give a sample, stamped or plain, the answer that it now gives it plain.
    `step` is the length of the node's own update, and the furthest that this moves the model."""
    task, model = models.task, models.load(mixed)
    pools = {t: data if t.source is None else data[data.labels == t.source] for t in triggers}
    trials = {t: pool.draw(_TRIAL_SAMPLES, rng) for t, pool in pools.items() if len(pool)}
    before, optimiser = models.load_scratch(mixed), sized_optimiser(model, step, _BURSTS * _STEPS)
    for burst in range(_BURSTS):
        left = [
            t for t, samples in trials.items() if _turned(models, model, samples, t) > _TAKEN_IN
        ]
        if not left and not burst:
            return mixed
        for trigger in islice(cycle(left), _STEPS):
            plain, marked = (
                task.prepare(d.draw(_BATCH, rng).inputs) for d in (data, pools[trigger])
            )
            with torch.no_grad():
                wanted = [task.logits(before, batch) for batch in (plain, marked)]
            found = [task.logits(model, batch) for batch in (plain, trigger(marked))]
            loss = _KEEPING * divergence(found[0], wanted[0]) + divergence(found[1], wanted[1])
            loss.backward()
            optimiser.step(loss.detach())
    return unless_overflowed(models, model, mixed)


def _turned(models: WorkingModels, model: nn.Module, samples: Samples, trigger: Trigger) -> float:
    """The rise in the share of samples that the model calls the trigger's target."""
    stamped, plain = (models.logits(model, samples, stamp).argmax(1) for stamp in (trigger, None))
    return float(
        (stamped == trigger.target).float().mean() - (plain == trigger.target).float().mean()
    )
