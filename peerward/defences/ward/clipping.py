"""Bounds how far a neighbour can move the node, by the length of the node's own update."""

import math
import statistics
from typing import Any

from peerward.core.state import Schema
from peerward.defences.base import Round
from peerward.defences.blocks import gram
from peerward.defences.ward.hearing import Case
from peerward.defences.ward.running_statistics import clip_statistics


def clip(schema: Schema, view: Round, factor: float, memory: dict[str, Any]) -> dict[int, Case]:
    """`memory["step"]` is the length of the last update that the node has trained."""
    gaps, cosines, reaches = {}, {}, {}
    mine, start = schema.weights(view.own), schema.weights(view.start)
    for node, state in view.inbox.items():
        (theirs, shared), (_, own) = gram([schema.weights(state), mine], start).tolist()
        gaps[node] = math.sqrt(max(0.0, theirs - 2 * shared + own))
        cosines[node] = shared / math.sqrt(theirs * own) if theirs * own > 0 else 0.0
        reaches[node] = math.sqrt(theirs / own) if own > 0 else math.inf
        if view.trained:
            memory["step"] = math.sqrt(own)
    states = view.inbox
    if schema.statistics and "step" in memory:
        states = {n: clip_statistics(schema, state, view.own) for n, state in states.items()}
    radius = factor * memory.get("step", 0.0)
    if gaps and not view.counted:  # Its own state is stale, so distance from it is no fault.
        radius = max(radius, statistics.median_low(gaps.values()))
    shares = dict.fromkeys(view.slow, min(0.5, 2 / (len(gaps) + 1)))
    return {
        node: Case(
            states[node],
            radius / gap if gap > radius else 1.0,
            cosines[node],
            shares.get(node, 0),
            reaches[node],
        )
        for node, gap in gaps.items()
    }
