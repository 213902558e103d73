"""What the consortium's page shows, from its sites' bundles."""

from collections import Counter, defaultdict
from typing import Any

from peerward.runs.bundle import SiteResult

# A site may claim any number of neighbours and scores, and the page must stay small.
_COLUMNS, _SCORES, _REFUSALS = 100, 12, 300


def facts(sites: list[SiteResult]) -> dict[str, Any]:
    own = [site.id for site in sites]
    named = Counter(other for site in sites for other in site.neighbours)
    absent = [node for node, _ in named.most_common() if node not in set(own)]
    scores = Counter(name for site in sites for name in site.scores)
    refusals = [
        (site.id, other, edge)
        for site in sites
        for other, edge in site.neighbours.items()
        if edge.refused
    ]
    refusals.sort(key=lambda each: -each[2].refused)
    refused_by = defaultdict(list)
    for node, other, edge in refusals:
        if 2 * edge.refused > edge.heard:
            refused_by[other].append(node)
    return {
        "sites": sites,
        "absent": sorted(absent),
        "columns": sorted([*own, *absent][:_COLUMNS]),
        "scores": [name for name, _ in scores.most_common(_SCORES)],
        "refusals": refusals[:_REFUSALS],
        "hidden": max(0, len(refusals) - _REFUSALS),
        "refused_by": sorted(refused_by.items(), key=lambda item: -len(item[1]))[:_COLUMNS],
    }
