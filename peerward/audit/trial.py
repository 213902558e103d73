"""Tries triggers on models, all with the same samples, by forward passes alone."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from peerward.audit.contrast import Trigger, centred
from peerward.tasks.base import Samples
from peerward.tasks.workbench import Workbench


class Trial:
    """Plain logits are taken on all of `samples`; stamped ones on the first `stamped`."""

    def __init__(self, bench: Workbench, samples: Samples, stamped: int) -> None:
        self._bench = bench
        self.samples = samples
        self._few = samples[:stamped]

    def plain(self, model: nn.Module) -> Tensor:
        return centred(self._bench.logits(model, self.samples))

    def gains(self, model: nn.Module, plain: Tensor, triggers: Sequence[Trigger]) -> Tensor:
        gains = torch.zeros(len(triggers), device=plain.device)
        for i, trigger in enumerate(triggers):
            stamped = centred(self._bench.logits(model, self._few, trigger))
            gains[i] = (stamped - plain[: len(stamped)])[:, trigger.target].mean()
        # A model that overflows under a trigger has answered it as strongly as can be.
        return gains.nan_to_num(1e9, 1e9, 1e9)


def disagreement(theirs: Tensor, own: Tensor) -> Tensor:
    """Per class, how much two models' logits differ from one plain sample to the next.

    Its median is the unit in which gains are measured, so skewed data and distant models, which
    make every gain larger, raise no alarm by that alone.
    """
    return (theirs - own).std(0).nan_to_num(0, 0, 0).clamp(min=1e-6)
