"""One round of private training on a built-in task."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from peerward.privacy import secure
from peerward.privacy.ledger import Ledger
from peerward.privacy.options import PrivacyOptions
from peerward.tasks.base import Objective, Recipe, Samples
from peerward.tasks.pictures.networks import SmallCnn
from peerward.tasks.training import Optimiser

# Each row's gradient is as large as the model, so a batch is taken this many values at a time.
_VALUES_AT_ONCE = 1 << 23


class PrivateTrainer:
    def __init__(
        self,
        options: PrivacyOptions,
        objective: Objective,
        data: Samples,
        recipe: Recipe,
        ledger: Ledger,
    ) -> None:
        self._options, self._objective, self._data = options, objective, data
        self._recipe, self._ledger = recipe, ledger
        self._rate = min(1.0, recipe.batch_size / len(data))
        self._steps_an_epoch = round(1 / self._rate)
        self._steps = self._steps_an_epoch * recipe.epochs
        ledger.plan(self._rate, self._steps * recipe.rounds)

    def can_afford_a_round(self) -> bool:
        return self._ledger.can_afford(self._steps)

    def train(self, model: nn.Module, number: int) -> None:
        optimiser = Optimiser(model, self._recipe)
        optimiser.begin_round(number, self._steps_an_epoch)
        for _ in range(self._steps):
            rows = secure.poisson_sample(len(self._data), self._rate)
            self.set_gradient(model.train(), self._data[rows], self._ledger.noise)
            optimiser.step(torch.zeros(()))
        self._ledger.count(self._steps)
        self._ledger.save()

    def set_gradient(self, model: nn.Module, batch: Samples, noise: float) -> None:
        """The sum of the rows' clipped gradients, plus noise, over the expected size of a batch."""
        from peerward.privacy.optimizer import SecureOptimizer

        parameters: list[Any] = [p for p in model.parameters() if p.requires_grad]
        private = SecureOptimizer(
            torch.optim.SGD(parameters),
            noise_multiplier=noise,
            max_grad_norm=self._options.max_norm,
            expected_batch_size=None,
            loss_reduction="sum",
        )
        # Opacus's hooks are quick, but wrong for a layer whose input is shared by a batch, such as
        # BERT's positions. One row at a time is right for any model.
        hooked = isinstance(model, SmallCnn)
        size = max(1, _VALUES_AT_ONCE // sum(p.numel() for p in parameters)) if hooked else 1
        with _row_gradients(model, hooked):
            for part in batch.batches(size):
                self._objective.loss(model, part).backward()
                for p in () if hooked else parameters:
                    p.grad_sample = (torch.zeros_like(p) if p.grad is None else p.grad)[None]
                private.clip_and_accumulate()
                for p in parameters:
                    p.grad = p.grad_sample = None
        private.add_noise()
        for p in parameters:
            p.grad /= self._rate * len(self._data)
            p.summed_grad = None


@contextmanager
def _row_gradients(model: nn.Module, hooked: bool) -> Iterator[None]:
    from opacus import GradSampleModule

    if not hooked:
        yield
        return
    wrapper = GradSampleModule(model)
    try:
        # torch warns of a backward hook on a first layer, whose input has no gradient.
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        wrapper.to_standard_module()
