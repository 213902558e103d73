"""Finds the neighbours that do not train. They do no harm, but to average with them is slow."""

from collections.abc import Mapping

from torch import Tensor

from peerward.core.state import Schema
from peerward.defences.base import Round
from peerward.defences.ward.verdicts import Memory, Notes


def idle_neighbours(
    schema: Schema, view: Round, states: Mapping[int, Tensor], memory: Memory, notes: Notes
) -> list[int]:
    """Those that have sent back the very state that the node started from, and have not trained
    since. If all are idle none is named, as they are then the node's only link to the rest."""
    if not view.trained:
        return []
    earlier = memory.get("idle", [])
    idle = []
    for node, state in states.items():
        (theirs, shared), _ = schema.gram([state, view.own], view.start).tolist()
        # A state that has only been mixed lies behind the node's start.
        has_trained = shared > 0
        if not theirs or (node in earlier and not has_trained):
            idle.append(node)
    memory["idle"] = idle + [node for node in earlier if node not in states]
    if len(idle) == len(states):
        return []
    new = (node for node in idle if node not in earlier)
    notes += [("warning", {"text": f"leaves out node {node} until it trains"}) for node in new]
    return idle
