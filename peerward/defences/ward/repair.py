"""Takes out of a table's mixed model what a backdoor in the suspected columns has put in.

A few steps of training keep the mixed model's answers to the node's rows, and let each suspected
trigger draw an answer toward its target no more than it did before the mix. Doing so for every
column, sign or class would also undo what honest neighbours teach.
"""

import math

import torch
from torch import Tensor, nn

from peerward.defences.ward.columns import Suspected, stamped
from peerward.defences.ward.short_training import divergence, unless_overflowed
from peerward.tasks.base import Samples
from peerward.tasks.tensors import TensorClassifier
from peerward.tasks.working_models import WorkingModels

# Each row gets one of many unusual values, so a batch is large. Rows of a table cost little.
_STEPS, _BATCH = 12, 128
# The steps shrink, and add up to at most about this many lengths of the node's own update.
_REACH = 3.0
# Answers are softened, as in distillation, since a sure one would hide a shift of the boundary.
_TEMPERATURE = 3.0
# Resisting the triggers weighs this many times as much as keeping the answers.
_RESISTING = 2.0


def repair_columns(
    models: WorkingModels,
    data: Samples,
    mixed: Tensor,
    own: Tensor,
    suspected: list[Suspected],
    step: float,
    rng: torch.Generator,
) -> Tensor:
    """`step` is the length of the node's own update, so no learning rate has to be known."""
    task, model, unmixed = models.task, models.load(mixed), models.load_scratch(own)
    assert isinstance(task, TensorClassifier)
    plain = _blends(task.prepare(data.draw(_STEPS * _BATCH, rng).inputs), rng)
    marked, targets = _with_triggers(task, plain, suspected, rng)
    with torch.no_grad():
        # A TorchScript model that has been trained can attach a graph even under `no_grad`.
        wanted = task.logits(model, plain).float().detach()
        # Only a row's answer and its trigger's target are compared.
        pairs = torch.stack([wanted.argmax(1), targets], 1)
        effect = _lead(task.logits(unmixed, marked) - task.logits(unmixed, plain), pairs)
        allowed = _lead(wanted, pairs) + effect
    lengths = torch.linspace(2, 2 / _STEPS, _STEPS) * _REACH * step / _STEPS
    for length, rows in zip(lengths.tolist(), torch.arange(len(plain)).split(_BATCH), strict=True):
        changed = _softened(task.logits(model, plain[rows]), wanted[rows])
        lead = _lead(task.logits(model, marked[rows]), pairs[rows])
        swayed = _softened(*(_as_logits(z) for z in (lead.maximum(allowed[rows]), allowed[rows])))
        _descend(model, changed + _RESISTING * swayed, length)
    return unless_overflowed(models, model, mixed)


def _blends(rows: Tensor, rng: torch.Generator) -> Tensor:
    """Points between two rows, as in mixup. A model is sure of the few rows that it has learnt, so
    they alone would not hold its boundary in place."""
    first, second = rows[torch.randint(len(rows), (2, _STEPS * _BATCH), generator=rng)]
    return first.lerp(second, torch.rand(len(first), 1, generator=rng).to(rows) / 2)


def _with_triggers(
    task: TensorClassifier, plain: Tensor, suspected: list[Suspected], rng: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Each row with one of the triggers, at a quarter of its strength or more, and its target."""
    chosen = torch.randint(len(suspected), (len(plain),), generator=rng)
    signs = torch.stack([each.signs for each in suspected])[chosen]
    targets = torch.tensor([each.target for each in suspected])[chosen]
    reach = 1 - 0.75 * torch.rand(len(plain), 1, generator=rng).to(plain)
    return stamped(task, plain, signs, reach), targets.to(plain.device)


def _lead(logits: Tensor, pairs: Tensor) -> Tensor:
    """In each row, how far the logit of its pair's second class is above that of the first."""
    return logits.float().gather(1, pairs).diff(dim=1)


def _as_logits(lead: Tensor) -> Tensor:
    return torch.cat([torch.zeros_like(lead), lead], 1)


def _softened(logits: Tensor, wanted: Tensor) -> Tensor:
    return divergence(logits / _TEMPERATURE, wanted / _TEMPERATURE)


def _descend(model: nn.Module, loss: Tensor, longest: float) -> None:
    """Polyak's step down the gradient, which is short where there is little to repair. Adam would
    move every weight alike, also those that the node's few rows do not hold in place."""
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    slopes = torch.autograd.grad(loss, weights, materialize_grads=True)
    norm = math.hypot(*(float(slope.float().norm()) for slope in slopes))
    if 0 < norm < math.inf:
        length = min(longest, max(0.0, float(loss.detach())) / norm)
        for weight, slope in zip(weights, slopes, strict=True):
            weight.detach().sub_(slope.float() / norm, alpha=length)
