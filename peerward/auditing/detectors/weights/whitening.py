"""Rescales a weight matrix's update, so that directions which the node's data never pushes in
count for more. It is Shampoo's preconditioner (Gupta et al., 2018), at a low rank."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

# This many directions of a second moment are measured. All the others get one value.
_RANK = 32
# These are added to the variances, whose mean is 1. A trigger is rare among a layer's inputs, and
# moves its outputs in ordinary ways, so the input side is damped less.
_INPUT_DAMPING, _OUTPUT_DAMPING = 0.02, 0.3
# An eigenvalue under this share of the largest is rounding error.
_ROUNDING = 1e-5


class Spectrum(NamedTuple):
    """A second moment: its leading `directions` and their `variances`, and that of the `rest`."""

    directions: Tensor
    variances: Tensor
    rest: Tensor

    def whiten(self, rows: Tensor, damping: float) -> Tensor:
        usual = (self.rest + damping).rsqrt()
        changes = (self.variances + damping).rsqrt() - usual
        return rows * usual + (rows @ self.directions * changes) @ self.directions.T


class _SecondMoment:
    """A Nyström sketch of the second moment of rows that are seen once."""

    def __init__(self, width: int, device: torch.device, rng: torch.Generator) -> None:
        probes = torch.randn(width, min(width, _RANK), generator=rng)
        self._probes = torch.linalg.qr(probes).Q.to(device)
        self._sketch = torch.zeros_like(self._probes)
        self._trace = torch.zeros((), device=device)

    def add(self, rows: Tensor) -> None:
        self._sketch.addmm_(rows.T, rows @ self._probes)
        self._trace += rows.square().sum()

    def spectrum(self) -> Spectrum:
        width, rank = self._sketch.shape
        sketch = (self._sketch * width / self._trace).nan_to_num(0, 0, 0)
        values, vectors = torch.linalg.eigh((self._probes.T @ sketch).double())
        scales = values.rsqrt().where(values > _ROUNDING * values[-1].abs(), 0)
        factor = sketch @ (vectors * scales).float()
        variances, rotation = torch.linalg.eigh((factor.T @ factor).double())
        directions = functional.normalize(factor @ rotation.float(), dim=0)
        variances = variances.float().clamp(min=0)
        rest = (width - variances.sum()).clamp(min=0) / max(1, width - rank)
        return Spectrum(directions, variances.maximum(rest), rest)


class Whitening(NamedTuple):
    inputs: Spectrum
    outputs: Spectrum

    def __call__(self, update: Tensor) -> Tensor:
        update = self.inputs.whiten(update, _INPUT_DAMPING)
        return self.outputs.whiten(update.T, _OUTPUT_DAMPING).T


class GradientMoments:
    """The second moments of one matrix's gradients, on its input side and on its output side."""

    def __init__(self, shape: torch.Size, device: torch.device, rng: torch.Generator) -> None:
        self._outputs, self._inputs = (_SecondMoment(width, device, rng) for width in shape)

    def add(self, gradient: Tensor) -> None:
        """A neighbour's optimiser is not known. SGD follows the gradient, and Adam is nearer to its
        signs, so both count."""
        for step in (gradient, gradient.sign()):
            step = functional.normalize(step.flatten(), dim=0).view_as(step)
            self._inputs.add(step)
            self._outputs.add(step.T)

    def whitening(self) -> Whitening:
        return Whitening(self._inputs.spectrum(), self._outputs.spectrum())
