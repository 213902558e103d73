"""Takes out of a table's mixed model what a backdoor in the suspected columns has put in.

A few steps of training keep the mixed model's answers to the node's rows, and let unusual values in
those columns weaken an answer no more than they did before the mix. Doing so for every column would
also resist real effects, and cost accuracy.
"""

import math

import torch
from torch import Tensor, nn

from peerward.defences.ward.short_training import divergence, unless_overflowed
from peerward.tasks.base import Samples
from peerward.tasks.tensors import TensorClassifier
from peerward.tasks.working_models import WorkingModels

# Each row gets one of many unusual values, so a batch is large. Rows of a table cost little.
_STEPS, _BATCH = 12, 128
# The steps shrink, and add up to about this many lengths of the node's own update.
_REACH = 3.0
# Answers are softened, as in distillation, since a sure one would hide a shift of the boundary.
_TEMPERATURE = 3.0
# Resisting unusual values weighs this many times as much as keeping the answers.
_RESISTING = 2.0
# A repair is scaled back to this divergence of the answers to own rows, which bounds its cost.
_MOST_CHANGE = 0.02


def repair_columns(
    models: WorkingModels,
    data: Samples,
    mixed: Tensor,
    own: Tensor,
    signs: list[Tensor],
    step: float,
    rng: torch.Generator,
) -> Tensor:
    """`step` is the length of the node's own update, so no learning rate has to be known."""
    task, model, unmixed = models.task, models.load(mixed), models.load_scratch(own)
    assert isinstance(task, TensorClassifier)
    samples = data[torch.randint(len(data), (_STEPS * _BATCH,), generator=rng)]
    plain, answers = task.prepare(samples.inputs), models.logits(model, samples)
    stamped = _stamped(task, plain, torch.stack(signs), rng)
    lengths = torch.linspace(2, 2 / _STEPS, _STEPS) * _REACH * step / _STEPS
    batches = (each.split(_BATCH) for each in (plain, stamped, answers))
    for length, rows, marked, wanted in zip(lengths.tolist(), *batches, strict=True):
        with torch.no_grad():
            allowed = wanted + task.logits(unmixed, marked) - task.logits(unmixed, rows)
        changed = divergence(task.logits(model, rows) / _TEMPERATURE, wanted / _TEMPERATURE)
        swayed = _swayed(task.logits(model, marked).float(), allowed, wanted)
        _descend(model, _TEMPERATURE**2 * changed + _RESISTING * swayed, length)
    change = float(divergence(models.logits(model, samples), answers))
    # The divergence grows as the square of the distance.
    share = math.sqrt(_MOST_CHANGE / change) if change > _MOST_CHANGE else 1.0
    return mixed.lerp(unless_overflowed(models, model, mixed), share)


def _descend(model: nn.Module, loss: Tensor, length: float) -> None:
    """A step of that length down the gradient. Adam would move every weight alike, also those that
    the node's few rows do not hold in place, and so cost accuracy on a wide table."""
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    slopes = torch.autograd.grad(loss, weights, materialize_grads=True)
    norm = math.hypot(*(float(slope.float().norm()) for slope in slopes))
    if 0 < norm < math.inf:
        for weight, slope in zip(weights, slopes, strict=True):
            weight.detach().sub_(slope.float() / norm, alpha=length)


def _swayed(logits: Tensor, allowed: Tensor, wanted: Tensor) -> Tensor:
    """The divergence from the `allowed` logits, in the rows whose `wanted` answer is weaker."""
    answer = wanted.argmax(1, keepdim=True)
    now, least = (z.detach().log_softmax(1).gather(1, answer) for z in (logits, allowed))
    return divergence(logits, torch.where(now < least, allowed, logits.detach()))


def _stamped(task: TensorClassifier, plain: Tensor, signs: Tensor, rng: torch.Generator) -> Tensor:
    """Each row gets one of the `signs` or its opposite, since an update does not show which of the
    two it is. A column goes at least a quarter of the way to an end of the inputs' range."""
    choices = torch.cat([signs, -signs])
    chosen = choices[torch.randint(len(choices), (len(plain),), generator=rng)].to(plain.device)
    reach = 1 - 0.75 * torch.rand(len(plain), 1, generator=rng).to(plain)
    ends = task.normalise((chosen > 0).float()).to(plain)
    return torch.where(chosen != 0, plain.lerp(ends, reach), plain)
