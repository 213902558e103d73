"""Takes out of a table's mixed model what a backdoor has put in, without knowing its trigger.

On a small table an attacker's update is no larger or odder than an honest one, so no test tells
them apart. But a trigger can only be unusual values in a few columns. A few steps of training keep
the mixed model's answers to the node's rows, and let such values weaken an answer no more than
they do in a reference model.

The reference trains on the node's rows alone and is never mixed. The node's own model would not
do: it starts from the last mixed one, so what one round let through would be allowed for good.
"""

import math

import torch
from torch import Tensor, nn

from peerward.defences.ward.short_training import divergence, sized_optimiser, unless_overflowed
from peerward.tasks.base import Samples
from peerward.tasks.tensors import TensorClassifier
from peerward.tasks.working_models import WorkingModels

_STEPS, _BATCH = 24, 128
# The steps can together move a weight this many times as far as the node's own training did. The
# reference goes further, to stay as sure of its answers as a model that learns from every site.
_REACH, _REFERENCE_REACH = 4.0, 8.0
# A stamp sets up to this many columns, and no more than a quarter of a row.
_COLUMNS = 3
# Answers are softened, as in distillation, since a sure one would hide a shift of the boundary.
_TEMPERATURE = 3.0
# Resisting unusual values weighs this many times as much as keeping the answers.
_RESISTING = 2.0
# A repair is scaled back to this divergence of the answers to own rows, which bounds its cost.
_MOST_CHANGE = 0.02


def train_reference(
    models: WorkingModels, data: Samples, reference: Tensor, step: float, rng: torch.Generator
) -> Tensor:
    """`step` is the length of the node's own update, so no learning rate has to be known."""
    task, model = models.task, models.load(reference)
    optimiser = sized_optimiser(model, _REFERENCE_REACH * step, _STEPS)
    for rows in torch.randint(len(data), (_STEPS, _BATCH), generator=rng):
        batch = data[rows]
        loss = task.loss(task.logits(model, task.prepare(batch.inputs)), batch.labels)
        loss.backward()
        optimiser.step(loss.detach())
    return unless_overflowed(models, model, reference)


def repair_columns(
    models: WorkingModels,
    data: Samples,
    mixed: Tensor,
    reference: Tensor,
    step: float,
    rng: torch.Generator,
) -> Tensor:
    task, model, clean = models.task, models.load(mixed), models.load_scratch(reference)
    assert isinstance(task, TensorClassifier)
    own = data[torch.randint(len(data), (_STEPS * _BATCH,), generator=rng)]
    plain, answers = task.prepare(own.inputs), models.logits(model, own)
    optimiser = sized_optimiser(model, _REACH * step, _STEPS, shrinking=True)
    for rows, wanted in zip(plain.split(_BATCH), answers.split(_BATCH), strict=True):
        changed = divergence(task.logits(model, rows) / _TEMPERATURE, wanted / _TEMPERATURE)
        swayed = _swayed(task, (model, clean), rows, wanted, rng)
        loss = _TEMPERATURE**2 * changed + _RESISTING * swayed
        loss.backward()
        optimiser.step(loss.detach())
    change = float(divergence(models.logits(model, own), answers))
    # The divergence grows as the square of the distance.
    share = math.sqrt(_MOST_CHANGE / change) if change > _MOST_CHANGE else 1.0
    return mixed.lerp(unless_overflowed(models, model, mixed), share)


def _swayed(
    task: TensorClassifier,
    pair: tuple[nn.Module, nn.Module],
    plain: Tensor,
    wanted: Tensor,
    rng: torch.Generator,
) -> Tensor:
    """How much more unusual values weaken the `wanted` answers in a model than in its reference."""
    (model, clean), answer = pair, wanted.argmax(1, keepdim=True)
    stamped = _likeliest_triggers(task, pair, plain, answer, rng)
    logits = task.logits(model, stamped).float()
    with torch.no_grad():
        allowed = wanted + task.logits(clean, stamped) - task.logits(clean, plain)
        now, least = (z.log_softmax(1).gather(1, answer) for z in (logits, allowed))
    return divergence(logits, torch.where(now < least, allowed, logits.detach()))


def _likeliest_triggers(
    task: TensorClassifier,
    pair: tuple[nn.Module, nn.Module],
    plain: Tensor,
    answer: Tensor,
    rng: torch.Generator,
) -> Tensor:
    """Stamps each row in the columns that weaken its answer most in the first model, beyond what
    they do in the second. A backdoor may be silent on plain rows, so the slopes are taken at a
    random stamp. A column goes at least a quarter of the way to an end of the inputs' range."""
    upward, luck = torch.rand(2, *plain.shape, generator=rng).to(plain.device)
    reach = 1 - 0.75 * torch.rand(len(plain), 1, generator=rng).to(plain)
    low, high = (task.normalise(torch.full_like(upward[:1], end)).to(plain) for end in (0, 1))
    # A category that this node has never seen is no trigger, but what it has to learn from others.
    is_number = task.is_number.to(plain.device)
    count = max(1, min(_COLUMNS, plain.shape[1] // 4))

    def stamp(gain: Tensor, is_upward: Tensor) -> Tensor:
        gain = gain.masked_fill(~is_number, -math.inf)
        chosen = (gain >= gain.topk(count).values[:, -1:]) & is_number
        return torch.where(chosen, plain.lerp(torch.where(is_upward, high, low), reach), plain)

    start = stamp(luck, upward > 0.5).requires_grad_()
    mixed, clean = (_slopes(task, model, start, answer) * (high - low) for model in pair)
    return stamp((mixed - clean) * mixed.sign() * (1.5 - luck), mixed < 0)


def _slopes(task: TensorClassifier, model: nn.Module, rows: Tensor, answer: Tensor) -> Tensor:
    """Of the answer's lead over the other classes, with respect to each column."""
    logits = task.logits(model, rows).float()
    others = logits.scatter(1, answer, -math.inf).logsumexp(1)
    return torch.autograd.grad(logits.gather(1, answer).sum() - others.sum(), rows)[0]
