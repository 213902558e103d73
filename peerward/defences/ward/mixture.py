"""Averages the states that `ward` has taken, and tests the result before it replaces the node's.

States that are each harmless can be harmful together: one changes what a hidden unit hears, and
another what it says.
"""

from collections.abc import Mapping

from torch import Tensor

from peerward.defences.base import NodeContext, Round
from peerward.defences.blocks import weighted_sum
from peerward.defences.ward.harm_by_loss import LossTest
from peerward.defences.ward.hearing import Case, Hearing
from peerward.defences.ward.withholding import take_back


def checked_mixture(
    context: NodeContext, view: Round, cases: Mapping[int, Case], test: Hearing | LossTest | None
) -> tuple[Tensor, dict[int, float]]:
    """The new state, and the weight of each neighbour in it."""

    def mixture(nodes: list[int]) -> tuple[Tensor, dict[int, float]]:
        sizes = {node: context.weight(node) for node in nodes}
        total = sum(sizes.values()) + view.counted * context.weight(context.node)
        weights = {node: cases[node].clipping * sizes[node] / total for node in nodes}
        terms = {node: (cases[node].state, weights[node]) for node in nodes}
        terms[context.node] = view.own, 1 - sum(weights.values())
        # Summed in order of id, nodes that take the same states whole get the same bits.
        rows, factors = zip(*(terms[node] for node in sorted(terms)), strict=True)
        vector = weighted_sum(rows, factors)
        for node in nodes:
            take_back(vector, cases[node], view.own, weights[node])
        return vector, weights

    def is_harmful(vector: Tensor) -> bool:
        assert test is not None
        test.examine(case := Case(vector, clipping=1.0, cosine=1.0), False)
        return bool(case.harm)

    whole = mixture(list(cases))
    # A node whose own state is stale has nothing better to keep.
    if not (test and cases and view.counted and is_harmful(whole[0])):
        return whole
    kept: list[int] = []
    for node in sorted(cases, key=lambda node: -cases[node].cosine):
        if not is_harmful(mixture([*kept, node])[0]):
            kept.append(node)
    return mixture(kept)
