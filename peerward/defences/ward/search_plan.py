"""Whom a node searches in a round. A search costs more than all the other tests together."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from peerward.defences.ward.charges import Charge
from peerward.defences.ward.contrast import closeness
from peerward.defences.ward.hearing import Case

# On even data an honest neighbour seldom passes the first guilt. On text, it is the second.
_SUSPECT, _SUSPECT_BY_WORDS = 2 / 3, 0.5
# A neighbour with this much guilt or doubt is not searched again, as it stays refused without that.
SETTLED = 1.4
# With no suspect, a node still searches in this share of rounds, drawn in secret, for an attacker
# that has trained against the other tests.
_SPOT_CHECKS = 1 / 8


class Candidate(NamedTuple):
    """`screened` are its charges from the tests that need no trigger. `replayed` is its highest
    guilt or alarm under the triggers that the node knows."""

    case: Case
    record: dict[str, Any]
    screened: Mapping[str, Charge]
    replayed: float

    @property
    def suspicion(self) -> float:
        return max([self.replayed, *(charge.guilt for charge in self.screened.values())])

    @property
    def is_cleared(self) -> bool:
        """The slope test alone would miss a sticker that turns one class."""
        clear = {name for name, charge in self.screened.items() if not charge.blurred}
        return {"slope", "place"} <= clear and self.suspicion <= _SUSPECT

    @property
    def is_settled(self) -> bool:
        """Even a refused neighbour is searched once, for a trigger that convicts its partners."""
        guilts = (charge.guilt for charge in self.screened.values())
        return not _is_new(self) and max([self.record["doubt"], *guilts]) >= SETTLED

    @property
    def lead(self) -> int | None:
        """The class to aim at: one that a test now suspects, or that of its last conviction."""
        charge = max(self.screened.values(), default=Charge(0, ""))
        is_named = charge.guilt > _SUSPECT and charge.target is not None
        return charge.target if is_named else self.record.get("lead")


def to_search(
    candidates: Mapping[int, Candidate], number: int, share: float, rng: torch.Generator
) -> list[int]:
    """Suspects that have never been searched, or else as many as a `share` of the neighbours.
    Everyone is a suspect whom the cheap tests have not cleared."""
    if any("words" in each.screened for each in candidates.values()):
        return [node for node, each in candidates.items() if _has_faint_phrase(each)]
    left = {node: each for node, each in candidates.items() if not each.is_settled}
    suspects = {node: each for node, each in left.items() if not each.is_cleared}
    if new := [node for node, each in suspects.items() if _is_new(each)]:
        return sorted(new, key=lambda node: -suspects[node].suspicion)
    if not suspects and float(torch.rand((), generator=rng)) > _SPOT_CHECKS:
        return []
    # A fraction of a search carries over to the next round. It does not wait while a neighbour is
    # in doubt, who would be cleared only because the evidence against it has gone stale.
    rate = share * len(left)
    if any(each.record["doubt"] > 1 for each in left.values()):
        rate = math.ceil(rate)
    count = math.ceil(rate * number) - math.ceil(rate * (number - 1))
    chosen = suspects or left
    return sorted(chosen, key=lambda node: -_priority(chosen[node], number, rng))[:count]


def _is_new(candidate: Candidate) -> bool:
    return not candidate.record["searched"]


def _has_faint_phrase(candidate: Candidate) -> bool:
    """A backdoor that is learnt in a few steps leaves a faint trace, and only at first. Later
    searches would find real features in honest neighbours, and to unlearn those costs accuracy."""
    charge, is_first = candidate.screened.get("words"), candidate.record.get("word rounds") == 1
    return bool(charge and is_first and _SUSPECT_BY_WORDS < charge.guilt <= 1)


def _priority(candidate: Candidate, number: int, rng: torch.Generator) -> float:
    """It grows with the time since the last search, and with every sign of a backdoor."""
    spread, record = candidate.case.spread, candidate.record
    first, second = closeness(candidate.case.logits).topk(2).values.tolist()
    oddness = float(spread.max() / spread.median()) + first - second
    oddness += 2 * max(candidate.suspicion, record["doubt"])
    luck = 0.75 + float(torch.rand((), generator=rng)) / 2
    return (number - record["searched"]) * oddness**2 * luck
