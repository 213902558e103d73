"""FedAvg (McMahan et al. 2017), and the two references. Claimed sample counts play no part."""

from dataclasses import replace
from typing import Any

import numpy as np

from peerward.defences.base import Decision, Round, Rule, Verdict
from peerward.defences.classic.matrix import Inputs, MatrixRule, Mixed


class Mean(MatrixRule):
    by_coordinate = uses_weights = True

    @classmethod
    def combine(cls, inputs: Inputs, options: Any) -> Mixed:
        sizes = np.array(inputs.sizes or [1.0] * len(inputs.rows))
        return inputs.weighted(sizes / sizes.sum())


class Oracle(Mean):
    """The mean of honest neighbours: the floor for attack success, and not a defence."""

    honest_only = True


class Follow(Mean):
    """The mean of the others, for an attacker that must track honest models, not its own lies."""

    def mix(self, view: Round) -> Decision:
        return super().mix(replace(view, counted=False, own=view.start))


class Alone(Rule):
    """No mixing: what a node would reach without its peers."""

    takes_held_states = True

    def mix(self, view: Round) -> Decision:
        return Decision(view.own, dict.fromkeys(view.inbox, Verdict(0.0, reason="never mixes")))

    @classmethod
    def nominal(
        cls, options: Any, node: int, neighbours: tuple[int, ...], defenders: frozenset[int]
    ) -> dict[int, float]:
        return {node: 1.0}
