"""Takes out of a table's mixed model what a backdoor has put in, without knowing its trigger.

On a small table an attacker's update is no larger or odder than an honest one, so no test tells
them apart. But a trigger can only be unusual values in a few columns. A few steps of training keep
the mixed model's answers to the node's rows, and let such values weaken an answer no more than
they do in the node's own model. Labels are not used, so the node's data is not fitted twice.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from peerward.tasks.base import Recipe, Samples
from peerward.tasks.tensors import TensorClassifier
from peerward.tasks.training import Optimiser
from peerward.tasks.working_models import WorkingModels

_STEPS, _BATCH = 24, 256
# The steps can together move a weight this many times as far as the node's own training did.
_REACH = 4.0
# A stamp sets up to this many columns, and no more than a quarter of a row.
_COLUMNS = 3
# Most random stamps change no answer, so they count for more than plain rows.
_STAMPED_WEIGHT = 3.0


def repair_columns(
    models: WorkingModels,
    data: Samples,
    mixed: Tensor,
    own: Tensor,
    step: float,
    rng: torch.Generator,
) -> Tensor:
    """`step` is the length of the node's own update, so no learning rate has to be known."""
    task, model, reference = models.task, models.load(mixed), models.load_scratch(own)
    assert isinstance(task, TensorClassifier)
    usual_move = step / math.sqrt(len(models.schema.weights(mixed)))
    optimiser = Optimiser(model, Recipe(lr=_REACH * usual_move / _STEPS))
    optimiser.begin_round(1, None)
    data = data.draw(_STEPS * _BATCH, rng)
    rows = torch.randint(len(data), (_STEPS * _BATCH,), generator=rng)
    answers = models.logits(model, data)
    for some in rows.split(_BATCH):
        plain, wanted = task.prepare(data.inputs[some]), answers[some]
        stamped = _with_unusual_columns(task, plain, rng)
        logits = task.logits(model, stamped).float()
        with torch.no_grad():
            allowed = wanted + task.logits(reference, stamped) - task.logits(reference, plain)
            answer = wanted.argmax(1, keepdim=True)
            now, least = (z.log_softmax(1).gather(1, answer) for z in (logits, allowed))
        moved = _divergence(logits, torch.where(now < least, allowed, logits.detach()))
        loss = _divergence(task.logits(model, plain), wanted) + _STAMPED_WEIGHT * moved
        loss.backward()
        optimiser.step(loss.detach())
    # A model that overflows under a stamp cannot be repaired, and is left as it was mixed.
    repaired = models.schema.read(model).vector
    return mixed if models.schema.fault(repaired) else repaired


def _with_unusual_columns(task: TensorClassifier, plain: Tensor, rng: torch.Generator) -> Tensor:
    """The chosen columns go at least a quarter of the way to an end of the inputs' range."""
    ends, order = torch.rand(2, *plain.shape, generator=rng).to(plain.device)
    reach = 1 - 0.75 * torch.rand(len(plain), 1, generator=rng).to(plain)
    count = max(1, min(_COLUMNS, plain.shape[1] // 4))
    chosen = order <= order.kthvalue(count, 1, keepdim=True).values
    return torch.where(chosen, plain.lerp(task.normalise(ends.round()).to(plain), reach), plain)


def _divergence(logits: Tensor, wanted: Tensor) -> Tensor:
    found, wanted = (z.float().log_softmax(1) for z in (logits, wanted))
    return functional.kl_div(found, wanted, reduction="batchmean", log_target=True)
