"""Bounds a neighbour's running statistics, which play no part in the clipping radius."""

import torch
from torch import Tensor

from peerward.core.state import Schema

# A neighbour's deviation may be this many times the node's own, and its mean may lie this many of
# the node's deviations away. Training renews the statistics, so a bound costs an honest one little.
_REACH = 4.0
# This is BatchNorm's own floor under a variance.
_EPSILON = 1e-5


def clip_statistics(schema: Schema, state: Tensor, own: Tensor) -> Tensor:
    spans, clipped = {entry.name: entry.span for entry in schema.statistics}, state
    for name, span in spans.items():
        variance = spans.get(name.replace("running_mean", "running_var"))
        if variance is None:
            continue
        reach = _REACH * (own[variance] + _EPSILON).sqrt()
        if span == variance:
            bounded = state[span].clamp(max=reach.square())
        else:
            bounded = state[span].clamp(own[span] - reach, own[span] + reach)
        if not torch.equal(bounded, state[span]):
            clipped = state.clone() if clipped is state else clipped
            clipped[span] = bounded
    return clipped
