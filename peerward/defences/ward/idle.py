"""Finds the neighbours that do not train. They do no harm, but to average with them is slow."""

from collections.abc import Mapping

from torch import Tensor

from peerward.core.state import Schema
from peerward.defences.base import Round
from peerward.defences.blocks import gram

# A state that has only been mixed is nearer than this many updates to the node's start, or behind.
_TRAINED = 0.7


def idle_neighbours(
    schema: Schema, view: Round, states: Mapping[int, Tensor], earlier: list[int]
) -> list[int]:
    """Those that have sent back the very state that the node started from, and have not trained
    since. `earlier` were idle in the last round."""
    own, start = schema.weights(view.own), schema.weights(view.start)
    idle = []
    for node, state in states.items():
        (theirs, shared), (_, ours) = gram([schema.weights(state), own], start).tolist()
        has_trained = theirs > _TRAINED**2 * ours and shared > 0
        if not theirs or (node in earlier and not has_trained):
            idle.append(node)
    return idle
