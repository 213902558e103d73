"""Whom to audit: sampling by discounted upper confidence bound (the paper's equation 7)."""

import math
from collections.abc import Mapping

import torch


def draw(weights: Mapping[int, float], count: int, rng: torch.Generator) -> list[int]:
    """`count` keys without replacement, in proportion to their weights."""
    keys = sorted(weights)
    if count <= 0 or not keys:
        return []
    odds = torch.tensor([max(weights[key], 1e-9) for key in keys], dtype=torch.float64)
    return [keys[i] for i in torch.multinomial(odds, min(count, len(keys)), generator=rng)]


def choose(
    value: Mapping[int, float],
    visits: Mapping[int, float],
    count: int,
    exploration: float,
    rng: torch.Generator,
) -> list[int]:
    """`count` keys of `value`: the unvisited first, then drawn by their bounds."""
    unvisited = draw({key: 1.0 for key in value if not visits[key]}, count, rng)
    spent = math.log(max(1.0, sum(visits.values())))
    bounds = {
        key: value[key] + exploration * math.sqrt(2 * spent / max(visits[key], 1e-12))
        for key in value
        if visits[key]
    }
    return sorted(unvisited + draw(bounds, count - len(unvisited), rng))
