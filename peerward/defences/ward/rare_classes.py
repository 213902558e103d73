"""The classes that a node holds little of, and those that at most one site near it holds.

To a node that has never seen a class, its one holder looks just like a backdoor toward it. But if
an honest neighbour holds the class too, an attacker makes two who know it, and both are judged.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from peerward.tasks.base import Samples
from peerward.tasks.working_models import WorkingModels

# A node is taken for a class's one holder only with this many times an even share of it.
_RICH = 2.0
# A class is known if its logit is above this share of the node's own classes. The very lowest of
# those has sunk almost as far as a class that training never meets.
_LEAST_KNOWN = 0.1
# A node that holds less than this share of the classes knows too little of what others hold.
_NARROW = 0.75
# A real feature looks this much more like a backdoor if the node holds next to none of its class,
# if it holds none, and if one neighbour holds all that there is of it.
_SCARCE, LACKED, _RARE = 1.4, 2.0, 3.0
# Under this share of an even share, a class is all but missing. Natural imbalance stays above it.
_MISSING = 0.05
# Under this share, a node's own samples cannot show what a real feature of the class does.
_FEW = 0.2


def is_skewed(counts: Tensor) -> bool:
    return bool(counts.min() < _MISSING * counts.float().mean())


def little_known(counts: Tensor) -> Tensor:
    """By class, whether the node has too few samples to tell its real features from a trigger."""
    return counts < _FEW * counts.float().mean()


def well_known(logits: Tensor) -> Tensor:
    """By class, whether a model has been taught it, from its centred `logits` for any samples.
    Training sinks the logit of a class that it seldom meets."""
    return logits.mean(0).cpu() > 0


def is_narrow(models: WorkingModels, data: Samples) -> bool:
    return len(data.labels.unique()) < _NARROW * models.task.classes


def leeway(counts: Tensor, rare: Sequence[int] = ()) -> Tensor:
    """By class, what evidence of a backdoor toward it is divided by. It is 1 for a class of which
    the node holds half of an even share."""
    scarcity = (1 - 2 * counts / counts.float().mean()).clamp(min=0)
    factors = torch.where(counts > 0, 1 + (_SCARCE - 1) * scarcity, LACKED)
    factors[[label for label in rare if not counts[label]]] = _RARE
    return factors


def find_rare(counts: Tensor, own: Tensor, others: Sequence[Tensor]) -> list[int]:
    """From the node's count of each class, and from each model's mean logits on its samples.

    Training sinks the logit of a class that it never meets. That shows only before the first mix.
    """
    theirs, held = torch.stack(list(others)), counts > 0
    floor = own[held].quantile(_LEAST_KNOWN, interpolation="lower")
    holders = (theirs > floor).sum(0)
    elsewhere = ~held & (own < floor) & (holders <= 1)
    only_here = (counts > _RICH * counts.float().mean()) & (theirs < floor).all(0)
    return (elsewhere | only_here).nonzero().flatten().tolist()
