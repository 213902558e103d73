"""Measures how concentrated each site's recent updates are."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from peerward.auditing.comparison import Comparison
from peerward.auditing.detectors.weights.low_rank import Whitening, add_update, factors
from peerward.core.buffers import returning_memory
from peerward.core.state import Entry

# Concentration in one direction counts this much. Concentration in one rare input is the rest.
_DIRECTION = 0.72
# A matrix is measured on at most about this many values: on every few rows, from a secret one on.
_MOST_VALUES = 1 << 20


class Summary(NamedTuple):
    """A suspect's updates, as logarithms that are averaged over the matrices: the concentration of
    their sum, that of the sum's difference from the reference's, and the last update's length over
    the reference's."""

    concentration: float
    difference: float
    length: float


def weight_matrices(comparison: Comparison) -> list[Entry]:
    """The weights that can be measured. An embedding's rows are its inputs, and the head of two
    classes has only one direction to move in, so those are left out."""
    model = comparison.models.model
    tables = {id(each.weight) for each in model.modules() if isinstance(each, nn.Embedding)}
    names = {
        name
        for name, weight in model.named_parameters(remove_duplicate=False)
        if id(weight) not in tables and weight.ndim > 1 and 2 < len(weight) < weight.numel()
    }
    return [entry for entry in comparison.models.schema.floats if entry.name in names]


def summarise(
    comparison: Comparison, entries: list[Entry], sums: dict[str, Any], secret: int
) -> dict[int, Summary]:
    """Adds this round's updates to `sums`, and summarises each suspect's. Only the matrices that
    the reference has moved count, so there may be no summaries."""

    def added(site: object, state: Tensor, entry: Entry) -> tuple[Tensor | None, float]:
        """The site's new sum, which is None if it has no update, and the update's length."""
        step = math.ceil(min(entry.shape[0] / 3, math.prod(entry.shape) / _MOST_VALUES))
        some, shape = slice(secret % step, None, step), (entry.shape[0], -1)
        now, before = (each[entry.span].view(shape)[some] for each in (state, comparison.before))
        update = now.float() - before
        length, saved = float(update.norm()), sums.setdefault(str(site), {})
        has_moved = 0 < length < math.inf
        return add_update(saved, entry.name, update, comparison.rng) if has_moved else None, length

    rows = {key: list[Summary]() for key in comparison.suspects}
    for entry in returning_memory(entries):
        own, own_length = added("own", comparison.reference, entry)
        if own is None:
            continue
        whiten = Whitening(own, comparison.rng)
        for key, state in comparison.suspects.items():
            theirs, length = added(key, state, entry)
            if theirs is None or torch.equal(theirs, own):
                # A suspect with no update of its own in this matrix counts as the reference does.
                theirs, apart, length = own, own, own_length
            else:
                apart = theirs - own
            # Beside a neighbour that sends noise, honest ones would look concentrated.
            total = _concentration(theirs, whiten, comparison.rng, math.sqrt(whiten.shares[0]))
            difference = _concentration(apart, whiten, comparison.rng, least=0.0)
            rows[key].append(Summary(total, difference, math.log(length / own_length)))
    return {key: Summary(*np.mean(each, axis=0).tolist()) for key, each in rows.items() if each}


def _concentration(matrix: Tensor, whiten: Whitening, rng: torch.Generator, least: float) -> float:
    """Of the matrix at length 1, a weighted mean of two logarithms: that of its top singular value,
    or of `least` if that is more, and that of its longest column once it is whitened."""
    unit = matrix / matrix.norm()
    top = torch.linalg.matrix_norm(factors(unit, rng)[1], 2).clamp(min=least)
    rare_input = whiten(unit).norm(dim=0).max()
    return float(rare_input.log().lerp(top.log(), _DIRECTION))
