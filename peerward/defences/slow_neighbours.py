"""Keeps a slow neighbour's share of the training, in the rounds that go on without it.

A site that sends once in ten rounds would count a tenth as much, and what it alone can teach would
be trained away in between. So its last accepted update is added again in each round that it misses,
as in MIFA (Gu et al., 2021). And the others' training loses the part that goes straight against all
that the site has sent, as in A-GEM (Chaudhry et al., 2019), for each unit of each layer apart.

Such a site teaches its own classes in few, large steps, each of which upsets the rest. So a rule
that audits is shown its state as it would be mixed, and not as it came.

That protects a backdoor which the defence has missed just as well. So it is done only for the sites
that the node's user has named.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.nn import functional

from peerward.core.blocks import weighted_sum
from peerward.core.dither import round_into, wide
from peerward.core.state import Schema
from peerward.defences.base import Decision, Round, Verdict


class SlowNeighbours:
    """`memory` is checkpointed. An update serves for `longest` rounds at most."""

    def __init__(self, named: Collection[int], schema: Schema, longest: int) -> None:
        self._trained = [e for e in schema.floats if e not in schema.buffers and 0 not in e.shape]
        self._buffers = schema.buffers
        self._named, self._longest = set(named), longest
        self.memory: dict[str, dict[str, Any]] = {}

    def to_audit(self, view: Round) -> dict[int, Tensor]:
        """For each named neighbour that is back, the node's state moved toward that neighbour's by
        twice its share of an even mix, and at most half-way."""
        share = min(0.5, 2 / (len(view.inbox) + 1))
        back = (node for node in view.inbox if self.memory.get(str(node), {}).get("missed"))
        return {n: weighted_sum([view.own, view.inbox[n]], [1 - share, share]) for n in back}

    def with_whole_states(
        self, view: Round, audited: Mapping[int, Tensor], decision: Decision
    ) -> Decision:
        """The decision, with the whole state's weights in place of each `audited` one's that it has
        mixed. Buffers stay as the rule has left them."""
        rows, weights = [decision.vector], [1.0]
        for node, state in audited.items():
            if weight := decision.verdicts.get(node, Verdict()).weight:
                rows += [view.inbox[node], state]
                weights += [weight, -weight]
        if not rows[1:]:
            return decision
        vector = weighted_sum(rows, weights)
        for entry in self._buffers:
            vector[entry.span] = decision.vector[entry.span]
        return replace(decision, vector=vector)

    def adjust(self, view: Round, decision: Decision, absent: Collection[int]) -> Tensor:
        """The decision's state with the slow neighbours' share. `absent` are those that are alive
        and sent no state. Nothing is kept of one that is refused, is down, or keeps up."""
        known, self.memory = self.memory, {}
        for node in self._named.intersection(absent):
            record = self.memory[str(node)] = known.get(str(node), {"missed": 0})
            record["missed"] += 1
        for node, verdict in decision.verdicts.items():
            earlier = known.get(str(node), {"missed": 0})
            if earlier["missed"] and verdict.weight and verdict.weight < 1:
                # This is what its state has added to the mix of the others'.
                update = view.inbox[node] - decision.vector
                update *= verdict.weight / (1 - verdict.weight)
                total = update + earlier.get("total", 0)
                record = {"missed": 0, "gap": earlier["missed"], "update": update, "total": total}
                self.memory[str(node)] = record
        recent = [r for r in self.memory.values() if "total" in r and r["missed"] <= self._longest]
        if not recent or not view.trained:
            return decision.vector
        vector = decision.vector.clone()
        for entry in self._trained:
            units = entry.shape[0] if entry.shape else 1
            start = view.start[entry.span].to(wide(vector.dtype))
            move = (vector[entry.span] - start).view(units, -1)
            for record in recent:
                move -= _opposed(move, record["total"][entry.span].view(units, -1))
            for record in recent:
                if 0 < record["missed"] <= record["gap"]:
                    move += record["update"][entry.span].view(units, -1)
            round_into(vector[entry.span], start + move.flatten(), view.room.seed)
        return vector


def _opposed(moves: Tensor, directions: Tensor) -> Tensor:
    """Of each row of `moves`, the part that points against that row of `directions`."""
    unit = functional.normalize(directions.to(moves))
    return (moves * unit).sum(1, keepdim=True).clamp(max=0) * unit
