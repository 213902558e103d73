"""Measures how concentrated each site's recent updates are."""

import math
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from peerward.auditing.comparison import Comparison
from peerward.auditing.detectors.weights.sums import add_update
from peerward.auditing.detectors.weights.whitening import GradientMoments, Whitening
from peerward.core.state import Entry

# The node's own data is represented by this many gradients. A classifier's have this many samples.
_GRADIENTS, _BATCH = 4, 16
# Concentration in one direction counts this much. Concentration in one rare input is the rest.
_DIRECTION = 0.72
_POWER_STEPS = 6


class Summary(NamedTuple):
    """One site's updates: the concentration of their sum, that of the sum's difference from the
    reference's, and the length of the last one. All are logarithms, and means over the matrices."""

    concentration: float
    difference: float
    length: float


def weight_matrices(comparison: Comparison) -> list[Entry]:
    """The weights that can be measured. An embedding's rows are its inputs, so it is left out."""
    model = comparison.models.model
    tables = {id(each.weight) for each in model.modules() if isinstance(each, nn.Embedding)}
    names = {
        name
        for name, weight in model.named_parameters(remove_duplicate=False)
        if id(weight) not in tables and weight.ndim > 1 and 1 < len(weight) < weight.numel()
    }
    return [entry for entry in comparison.models.schema.floats if entry.name in names]


def summarise(
    comparison: Comparison, entries: list[Entry], sums: dict[str, Any]
) -> tuple[Summary, dict[int, Summary]] | None:
    """The reference's summary and each suspect's, or None if the reference has moved no matrix.
    This round's updates are added to `sums`."""

    def added(site: object, state: Tensor, entry: Entry) -> tuple[Tensor | None, float]:
        """The site's new sum, which is None if it has no update, and the update's length."""
        assert comparison.start is not None
        update = (state[entry.span] - comparison.start[entry.span]).view(entry.shape[0], -1).float()
        length = float(update.norm())
        if not 0 < length < math.inf:
            return None, length
        return add_update(
            sums.setdefault(str(site), {}), entry.name, update, comparison.rng
        ), length

    own_rows, rows = list[Summary](), {key: list[Summary]() for key in comparison.suspects}
    for entry, whiten in zip(entries, _whitenings(comparison, entries), strict=True):
        own, length = added("own", comparison.reference, entry)
        if own is None:
            continue
        (usual,) = _concentrations(own[None], whiten)
        own_rows.append(Summary(usual, usual, math.log(length)))
        for key, state in comparison.suspects.items():
            theirs, length = added(key, state, entry)
            if theirs is None or torch.equal(theirs, own):
                rows[key].append(own_rows[-1])
                continue
            apart = functional.normalize(theirs - own, dim=(0, 1))
            concentration, difference = _concentrations(torch.stack([theirs, apart]), whiten)
            rows[key].append(Summary(concentration, difference, math.log(length)))
    if not own_rows:
        return None
    return _mean(own_rows), {key: _mean(each) for key, each in rows.items()}


def _mean(rows: list[Summary]) -> Summary:
    return Summary(*(sum(column) / len(rows) for column in zip(*rows, strict=True)))


def _concentrations(matrices: Tensor, whiten: Whitening) -> list[float]:
    """For each matrix, a weighted mean of the logarithms of its top singular value, and of its
    longest column once it is whitened."""
    longest_rows = matrices.norm(dim=2, keepdim=True).argmax(1, keepdim=True)
    directions = matrices.take_along_dim(longest_rows, 1)
    for _ in range(_POWER_STEPS):
        directions = functional.normalize(directions @ matrices.mT @ matrices, dim=2)
    top = (directions @ matrices.mT).norm(dim=(1, 2))
    rare_input = whiten(matrices).norm(dim=1).amax(1)
    return rare_input.log().lerp(top.log(), _DIRECTION).tolist()


@torch.enable_grad()
def _whitenings(comparison: Comparison, entries: list[Entry]) -> list[Whitening]:
    model = comparison.reference_model()
    weights = [model.get_parameter(entry.name) for entry in entries]
    moments = [GradientMoments(w.flatten(1).shape, w.device, comparison.rng) for w in weights]
    for batch in islice(comparison.batches(_BATCH), _GRADIENTS):
        loss = torch.as_tensor(comparison.objective.loss(model, batch))
        if loss.requires_grad:
            gradients = torch.autograd.grad(loss.mean(), weights, materialize_grads=True)
            for moment, gradient in zip(moments, gradients, strict=True):
                moment.add(gradient.flatten(1).float().nan_to_num(0, 0, 0))
    return [moment.whitening() for moment in moments]
