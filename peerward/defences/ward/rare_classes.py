"""The classes that at most one site holds, among a node and its neighbours.

To a node that has never seen a class, its one holder looks just like a backdoor toward it. But if
an honest neighbour holds the class too, an attacker makes two who know it, and both are judged.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

# A node is taken for a class's one holder only with this many times an even share of it.
_RICH = 2.0


def find_rare(counts: Tensor, own: Tensor, others: Sequence[Tensor]) -> list[int]:
    """From the node's count of each class, and from each model's mean logits on its samples.

    Training sinks the logit of a class that it never meets. That shows only before the first mix.
    """
    theirs, held = torch.stack(list(others)), counts > 0
    floor = own[held].min()
    holders = (theirs > (own + floor) / 2).sum(0)
    elsewhere = ~held & (own < floor) & (holders <= 1)
    only_here = (counts > _RICH * counts.float().mean()) & (theirs < floor).all(0)
    return (elsewhere | only_here).nonzero().flatten().tolist()
