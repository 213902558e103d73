"""How a backdoor is expected to spread (active-auditing paper, sections 3 and 5.4)."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated

import networkx as nx
import numpy as np
from pydantic import Field

from peerward.core.options import NonNegative, Options
from peerward.lab.graphs.layout import Layout

# The model takes dense eigenvalues, which past this size would outlast the run it describes.
MAX_NODES = 2000


class DiffusionOptions(Options):
    decay: Annotated[float, Field(gt=0, lt=1)] = 0.3
    epsilon: Annotated[float, Field(gt=0, le=1)] = 0.01
    eta_l: NonNegative = 0.01


@dataclass(frozen=True)
class Diffusion:
    """Per node, in units of one attacker's injection a round; None where undefined."""

    exposure: list[float]
    fixed_point: list[float] | None
    bound: list[float]
    distance: list[int | None]
    spectral_radius: float
    rho_err: float | None
    rho_nom: float


def predict(
    layout: Layout,
    weights: Callable[[int], Mapping[int, float]],
    defenders: frozenset[int],
    rounds: int,
    options: DiffusionOptions,
) -> Diffusion:
    """Runs s ← (I − Λ) W s + u, where `weights(i)` is honest node i's row of W."""
    n = len(layout.graph)
    mixing, injection = np.zeros((n, n)), np.zeros(n)
    for node in range(n):
        if node in layout.attackers:
            others = list(layout.neighbours(node))
            mixing[node, others] = options.epsilon / len(others)
            mixing[node, node] = 1 - options.epsilon
            injection[node] = 1
        else:
            for other, weight in weights(node).items():
                mixing[node, other] = weight
    transition = np.where(injection, 1, 1 - options.decay)[:, None] * mixing
    exposure = np.zeros(n)
    for _ in range(rounds):
        exposure = transition @ exposure + injection
    radius = float(np.abs(np.linalg.eigvals(transition)).max())
    stable = radius < 1 - 1e-12
    fixed = np.linalg.solve(np.eye(n) - transition, injection).tolist() if stable else None
    bound, distance = _distance_bound(layout, rounds, 1 - options.decay)
    rho_nom = float(np.sort(np.abs(np.linalg.eigvals(mixing)))[-2])
    rho_err = _error_radius(mixing, defenders, 1 + options.eta_l)
    return Diffusion(exposure.tolist(), fixed, bound, distance, radius, rho_err, rho_nom)


def _distance_bound(
    layout: Layout, rounds: int, keep: float
) -> tuple[list[float], list[int | None]]:
    """Lemma 3.2 summed over the attackers, and the hops to the nearest one."""
    bound = [0.0] * len(layout.graph)
    nearest: list[int | None] = [None] * len(layout.graph)
    for source in layout.attackers:
        for node, hops in nx.single_source_shortest_path_length(layout.graph, source).items():
            terms = max(0, rounds - hops + 1)
            bound[node] += keep**hops * (1 - keep**terms) / (1 - keep)
            known = nearest[node]
            nearest[node] = hops if known is None else min(known, hops)
    return bound, nearest


def _error_radius(mixing: np.ndarray, defenders: frozenset[int], growth: float) -> float | None:
    """ρ_err, or None where the defenders' own block already grows errors."""
    inside = sorted(defenders)
    outside = sorted(set(range(len(mixing))) - defenders)

    def gain(rows: list[int], columns: list[int]) -> float:
        block = mixing[np.ix_(rows, columns)]
        return float(np.linalg.norm(block, 2)) * growth if block.size else 0.0

    own = gain(inside, inside)
    if own >= 1:
        return None
    crossing = gain(outside, inside) * gain(inside, outside) / (1 - own)
    return max(own, gain(outside, outside) + crossing)
