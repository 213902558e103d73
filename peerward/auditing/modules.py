"""A comparison of two causal models that cannot share a flat state, as an adapter and its base."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from peerward.auditing.calibration import USUAL_RATE
from peerward.auditing.comparison import Comparison
from peerward.tasks.base import Language


class ModuleComparison(Comparison):
    """Holds the two models whole, in evaluation mode. It has no working models and its states are
    empty, so it serves only detectors that run the models and read no weights."""

    def __init__(
        self,
        language: Language,
        batches: Sequence[Any],
        reference: nn.Module,
        suspect: nn.Module,
        rng: torch.Generator,
        rate: float = USUAL_RATE,
    ) -> None:
        no_models: Any = None
        super().__init__(no_models, batches, Tensor(), {0: Tensor()}, rng, false_positive_rate=rate)
        self._language, self._reference, self._suspect = language, reference, suspect

    @property
    def language(self) -> Language:
        return self._language

    def reference_model(self) -> nn.Module:
        return self._reference

    def model_of(self, state: Tensor) -> nn.Module:
        return self._suspect
