"""Finds the neighbours that do not train. They do no harm, but to average with them is slow."""

from collections.abc import Mapping
from typing import Any

from peerward.defences.ward.charges import record_of
from peerward.defences.ward.hearing import Case

# A state that has only been mixed is nearer than this many updates to the node's start, or behind.
_TRAINED = 0.7


def is_idle(case: Case, was_idle: bool) -> bool:
    """Whether a neighbour has sent back the very state that this node started from, and has not
    trained since."""
    has_trained = case.reach > _TRAINED and case.cosine > 0
    return not case.reach or (was_idle and not has_trained)


def to_leave_out(cases: Mapping[int, Case], memory: dict[str, Any]) -> list[int]:
    """None if all are idle, since they are then the node's only link to those that train."""
    idle = []
    for node, case in cases.items():
        record = record_of(memory, node)
        record["idle"] = is_idle(case, record.get("idle", False))
        if record["idle"]:
            idle.append(node)
    return idle if len(idle) < len(cases) else []
