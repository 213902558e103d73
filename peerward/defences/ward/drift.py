"""Finds the neighbours that drift away after an unusual score.

An attacker that never mixes gets so far away that its backdoor no longer stands out, and its scores
fall. But a refusal can part honest nodes too, where their link is the only path between them.
"""

from peerward.auditing.detector import MOST_SCORE, Score
from peerward.auditing.detectors.harm import Harm
from peerward.auditing.run import Report
from peerward.defences.ward.verdicts import UNUSUAL, Gaps, Memory

# Drift is this growth in distance, in this many rounds that began with no evidence against it.
_GROWTH, _ROUNDS = 2.0, 3
_FINDING = Score(MOST_SCORE, "after an unusual score it has drifted too far away to be tested")


def add_drift(reports: dict[int, Report], gaps: Gaps, update: float, memory: Memory) -> None:
    """The unit of distance is the longer of the node's update and the nearest other neighbour's
    distance. `gaps` are the neighbours' `distances`."""
    for node, (gap, _) in gaps.items():
        unit = max(update, min(gaps[other][0] for other in gaps if other != node))
        recent = memory.setdefault("distances", {}).setdefault(str(node), [])
        if unit and not memory.get("evidence", {}).get(str(node)):
            overall = reports[node].without(Harm.name).overall  # Distance does not hide harm.
            recent[:] = [*recent, [gap, max(1.0, gap / unit), overall]][-_ROUNDS:]
        elif len(recent) > 1 and recent[-1][1] < _GROWTH**0.5 * recent[0][1]:
            recent.clear()  # It was not half way to drifting when it was refused.
        if any(score > UNUSUAL for *_, score in recent):
            # The gap itself must grow too, as the unit shrinks when others cut their learning rate.
            first_gap, first_distance, _ = recent[0]
            if gap > max(first_gap, _GROWTH * first_distance * unit):
                reports[node] = Report({**reports[node].scores, "drift": _FINDING})
