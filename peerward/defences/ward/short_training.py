"""A few steps of training within an audit, where the node's own optimiser is not known."""

import math

from torch import Tensor, nn
from torch.nn import functional

from peerward.tasks.base import Recipe
from peerward.tasks.training import Optimiser
from peerward.tasks.working_models import WorkingModels


def sized_optimiser(model: nn.Module, length: float, steps: int) -> Optimiser:
    """Adam, at the rate at which `steps` can together move the weights by `length`."""
    count = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    rate = length / math.sqrt(count) / steps
    optimiser = Optimiser(model, Recipe(lr=rate))
    optimiser.begin_round(1, steps)
    return optimiser


def unless_overflowed(models: WorkingModels, model: nn.Module, before: Tensor) -> Tensor:
    """The model's state, or `before` if training has spoilt it."""
    after = models.schema.read(model).vector
    return before if models.schema.fault(after) else after


def divergence(logits: Tensor, wanted: Tensor) -> Tensor:
    found, wanted = (z.float().log_softmax(1) for z in (logits, wanted))
    return functional.kl_div(found, wanted, reduction="batchmean", log_target=True)
