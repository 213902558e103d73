"""Bounds a neighbour's running statistics, which play no part in the clipping radius."""

import torch
from torch import Tensor

from peerward.core.state import Schema

# A neighbour's mean and deviation may each exceed the node's own by this many of the node's
# deviations. Training renews the statistics, so the bound costs an honest neighbour little.
_REACH = 1.0
# This is BatchNorm's own floor under a variance.
_EPSILON = 1e-5


def clip_statistics(schema: Schema, state: Tensor, own: Tensor) -> Tensor:
    spans, clipped = {entry.name: entry.span for entry in schema.statistics}, state
    for name, span in spans.items():
        variance = spans.get(name.replace("running_mean", "running_var"))
        if variance is None:
            continue
        deviation = (own[variance] + _EPSILON).sqrt()
        reach = _REACH * deviation
        if span == variance:
            bounded = state[span].clamp(max=(deviation + reach).square())
        else:
            bounded = state[span].clamp(own[span] - reach, own[span] + reach)
        if not torch.equal(bounded, state[span]):
            clipped = state.clone() if clipped is state else clipped
            clipped[span] = bounded
    return clipped
