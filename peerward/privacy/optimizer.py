"""Opacus's optimiser, with secure noise."""

import torch
from opacus.optimizers import DPOptimizer

from peerward.privacy import secure


class SecureOptimizer(DPOptimizer):
    def clip_and_accumulate(self) -> None:
        # One row whose gradient is not finite would turn the whole sum into NaN, and so be seen.
        for sample in self.grad_samples:
            sample.nan_to_num_(0, 0, 0)
        super().clip_and_accumulate()

    @torch.no_grad()
    def add_noise(self) -> None:
        deviation = self.noise_multiplier * self.max_grad_norm
        for parameter in self.params:
            noised = secure.gaussian(parameter.numel()).view(parameter.shape).mul_(deviation)
            if parameter.summed_grad is not None:
                noised += parameter.summed_grad.cpu().view(parameter.shape)
            parameter.grad = torch.empty_like(parameter).copy_(noised)
