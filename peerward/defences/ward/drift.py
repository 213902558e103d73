"""Finds the neighbours that have drifted away since a finding.

An attacker that mixes with nobody gets so far away that its backdoor no longer stands out, and its
scores fall. An honest neighbour that is refused goes on mixing, and so stays near.
"""

from peerward.auditing.comparison import Comparison

# A neighbour has drifted once it is this many times as far away as before the finding.
_DRIFTED = 2.0


def drifted_neighbours(
    comparison: Comparison, evidence: dict[str, float], earlier: dict[str, list[float]]
) -> list[int]:
    """`earlier` keeps each one's last two distances, from rounds with no `evidence` against it.
    Their unit is the longer of the node's update and the nearest other neighbour's distance.
    Without another neighbour, it may be the node that has drifted."""
    if comparison.start is None or len(comparison.suspects) < 2:
        return []
    schema, own, drifted = comparison.models.schema, comparison.reference, []
    update = schema.distance(own, comparison.start)
    gaps = {node: schema.distance(own, state) for node, state in comparison.suspects.items()}
    for node, gap in gaps.items():
        unit = max(update, min(gaps[other] for other in gaps if other != node))
        recent = earlier.setdefault(str(node), [])
        if unit and not evidence.get(str(node)):
            recent[:] = [*recent[-1:], max(1.0, gap / unit)]
        elif recent and gap > _DRIFTED * min(recent) * unit:
            drifted.append(node)
    return drifted
