"""Opacus's optimiser, with secure noise."""

from collections.abc import Callable
from typing import Any

import torch
from opacus.optimizers import DPOptimizer

from peerward.core.errors import InputError
from peerward.privacy import secure
from peerward.privacy.models import SCALER


class SecureOptimizer(DPOptimizer):
    def clip_and_accumulate(self) -> None:
        # One row whose gradient is not finite would turn the whole sum into NaN, and so be seen.
        for sample in self.grad_samples:
            sample.nan_to_num_(0, 0, 0)
        if len(self.grad_samples[0]):
            super().clip_and_accumulate()

    @torch.no_grad()
    def add_noise(self) -> None:
        deviation = self.noise_multiplier * self.max_grad_norm
        for parameter in self.params:
            total = parameter.summed_grad
            noised = secure.noised(
                torch.zeros_like(parameter) if total is None else total, deviation
            )
            parameter.grad = torch.empty_like(parameter).copy_(noised.view(parameter.shape))


class ScriptOptimizer(SecureOptimizer):
    """`guard` takes the function that makes a step, and calls it if the step may be taken."""

    # A GradScaler then always calls `step`, after setting `found_inf`, and so can be refused there.
    _step_supports_amp_scaling = True

    def __init__(
        self, optimizer: Any, guard: Callable[[Callable[[], Any]], Any], **settings: Any
    ) -> None:
        super().__init__(optimizer, **settings)
        self._guard = guard

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        if hasattr(self, "found_inf"):
            raise InputError(SCALER)
        with torch.enable_grad():
            loss = closure() if closure else None
        self._guard(super().step)
        # A batch must not count again in the next step, however the loop clears its gradients.
        for parameter in self.params:
            parameter.grad_sample = parameter.summed_grad = None
        return loss
