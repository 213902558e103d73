"""A test of your own for `ward`. Name it under `defence.tests`, as `own_test:overconfidence`."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


@torch.no_grad()
def overconfidence(
    own: nn.Module, suspect: nn.Module, batches: Sequence[Sequence[Tensor]]
) -> float:
    """How much further apart the suspect's logits lie than the node's own."""
    inputs = torch.cat([batch[0] for batch in batches])
    return float((suspect(inputs).std() / own(inputs).std()).log())
