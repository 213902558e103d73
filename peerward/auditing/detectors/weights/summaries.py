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
    """A suspect's updates, as logarithms that are averaged over the matrices: the concentration of
    their sum, that of the sum's difference from the reference's, and the last update's length over
    the reference's."""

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
) -> dict[int, Summary]:
    """Adds this round's updates to `sums`, and summarises each suspect's. Only the matrices that
    the reference has moved count, so there may be no summaries."""

    def added(site: object, state: Tensor, entry: Entry) -> tuple[Tensor | None, float]:
        """The site's new sum, which is None if it has no update, and the update's length."""
        assert comparison.start is not None
        update = (state[entry.span] - comparison.start[entry.span]).view(entry.shape[0], -1).float()
        length, saved = float(update.norm()), sums.setdefault(str(site), {})
        has_moved = 0 < length < math.inf
        return add_update(saved, entry.name, update, comparison.rng) if has_moved else None, length

    rows = {key: list[Summary]() for key in comparison.suspects}
    for entry, whiten in zip(entries, _whitenings(comparison, entries), strict=True):
        own, own_length = added("own", comparison.reference, entry)
        if own is None:
            continue
        for key, state in comparison.suspects.items():
            theirs, length = added(key, state, entry)
            if theirs is None or torch.equal(theirs, own):
                # A suspect with no update of its own in this matrix counts as the reference does.
                theirs, apart, length = own, own, own_length
            else:
                apart = theirs - own
            found = _concentration(theirs, whiten), _concentration(apart, whiten)
            rows[key].append(Summary(*found, math.log(length / own_length)))
    return {key: _mean(each) for key, each in rows.items() if each}


def _mean(rows: list[Summary]) -> Summary:
    return Summary(*(sum(column) / len(rows) for column in zip(*rows, strict=True)))


def _concentration(matrix: Tensor, whiten: Whitening) -> float:
    """Of the matrix at length 1, a weighted mean of two logarithms: that of its top singular value,
    and that of its longest column once it is whitened."""
    unit = matrix / matrix.norm()
    direction = unit[unit.norm(dim=1).argmax()]
    for _ in range(_POWER_STEPS):
        direction = functional.normalize(unit @ direction @ unit, dim=0)
    top, rare_input = (unit @ direction).norm(), whiten(unit).norm(dim=0).max()
    return float(rare_input.log().lerp(top.log(), _DIRECTION))


@torch.enable_grad()
def _whitenings(comparison: Comparison, entries: list[Entry]) -> list[Whitening]:
    model = comparison.reference_model()
    parameters = dict(model.named_parameters(remove_duplicate=False))
    weights = [parameters[entry.name] for entry in entries]
    moments = [GradientMoments(w.flatten(1).shape, w.device, comparison.rng) for w in weights]
    for batch in islice(comparison.batches(_BATCH), _GRADIENTS):
        loss = torch.as_tensor(comparison.objective.loss(model, batch))
        if loss.requires_grad:
            gradients = torch.autograd.grad(loss.mean(), weights, materialize_grads=True)
            for moment, gradient in zip(moments, gradients, strict=True):
                moment.add(gradient.flatten(1).float().nan_to_num(0, 0, 0))
    return [moment.whitening() for moment in moments]
