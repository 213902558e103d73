"""Whom a node searches in a round. A search costs more than all the other tests together."""

import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch

from peerward.defences.ward.calibration import SETTLED
from peerward.defences.ward.charges import Charge, is_settled
from peerward.defences.ward.contrast import Aim
from peerward.defences.ward.hearing import Case

# On even data an honest neighbour seldom passes this guilt in the slope test, or the second in the
# place test.
_SUSPECT, _SUSPECT_BY_PLACE = 2 / 3, 0.45


class Candidate(NamedTuple):
    """`screened` are its charges from the tests that need no trigger. `replayed` is its highest
    guilt or alarm under the triggers that the node knows."""

    case: Case
    record: dict[str, Any]
    screened: Mapping[str, Charge]
    replayed: float

    @property
    def charge(self) -> Charge:
        return max(self.screened.values(), key=lambda each: each.guilt, default=Charge(0, ""))

    @property
    def is_screened(self) -> bool:
        """Whether those tests would have seen a backdoor. The slope test alone would miss a sticker
        that turns one class."""
        sharp = {name for name, charge in self.screened.items() if not charge.blurred}
        return "words" in sharp or {"slope", "place"} <= sharp

    @property
    def suspicion(self) -> float:
        return max(self.replayed, self.charge.guilt)

    @property
    def aim(self) -> Aim:
        """At what a test suspects, or else at the class of its last conviction. Only pictures have
        a short search, and it is of use only beside the place test."""
        charge, place = self.charge, self.screened.get("place")
        if charge.guilt > _SUSPECT and charge.target is not None:
            return Aim(charge.target, place and ("sticker" if charge is place else "faint"))
        # So faint a sticker needs no search where its place is withheld.
        if place and place.guilt > _SUSPECT_BY_PLACE and not self.case.withheld:
            return Aim(place.target, "sticker")
        return Aim(self.record.get("lead"))


def to_search(
    candidates: Mapping[int, Candidate],
    searched_for: Collection[int],
    number: int,
    share: float,
    rng: torch.Generator,
) -> dict[int, Aim]:
    """In order, each with the aim of its search.

    `searched_for` are the targets for which the node has searched a plainly guilty neighbour.
    """
    left = {n: c for n, c in candidates.items() if not is_settled(c.record, c.charge.guilt)}
    ranked = sorted(left, key=lambda node: -_priority(left[node], number, rng))
    unscreened = [node for node in ranked if not left[node].is_screened]
    new = [node for node in unscreened if not left[node].record["searched"]]
    guilty = [node for t, node in guiltiest_by_target(candidates).items() if t not in searched_for]
    if first := [*guilty, *new]:
        wide = sorted(first, key=lambda node: -candidates[node].suspicion)
    elif unscreened:
        # A fraction of a search carries over to the next round. It does not wait while a neighbour
        # is in doubt, who would be cleared only because the evidence against it has gone stale.
        rate = share * len(unscreened)
        if any(left[node].record["doubt"] > 1 for node in unscreened):
            rate = math.ceil(rate)
        wide = unscreened[: math.ceil(rate * number) - math.ceil(rate * (number - 1))]
    else:
        # A spot check, drawn in secret, is for an attacker that has trained against the other
        # tests. On text it would find real features, and to unlearn those costs accuracy.
        is_due = bool(torch.rand((), generator=rng) < share / 2)
        wide = [node for node in ranked if is_due and "place" in left[node].screened][:1]
    suspects = [node for node in ranked if left[node].aim.mask and node not in wide]
    aimed = {node: left[node].aim for node in suspects[: math.ceil(share * len(left))]}
    return {node: Aim(candidates[node].aim.target) for node in wide} | aimed


def guiltiest_by_target(candidates: Mapping[int, Candidate]) -> dict[int, int]:
    """By target, the guiltiest of the plainly guilty. Its trigger is evidence for the user and the
    neighbours, convicts its partners, and can be unlearnt."""
    ranked = sorted(candidates.items(), key=lambda item: item[1].charge.guilt)
    guiltiest = {each.charge.target: node for node, each in ranked if each.charge.guilt >= SETTLED}
    return {t: node for t, node in guiltiest.items() if t is not None}


def _priority(candidate: Candidate, number: int, rng: torch.Generator) -> float:
    """It grows with the time since the last search, and with every sign of a backdoor."""
    record = candidate.record
    suspicion = 1 + max(candidate.suspicion, record["doubt"])
    # The random part breaks ties in secret.
    return (number - record["searched"]) * suspicion**2 + float(torch.rand((), generator=rng))
