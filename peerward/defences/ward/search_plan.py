"""Whom a node searches in a round. A search costs more than all the other tests together."""

import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch

from peerward.defences.ward.charges import SETTLED, Charge, is_settled
from peerward.defences.ward.contrast import Aim, closeness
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
    def suspicion(self) -> float:
        return max(self.replayed, self.charge.guilt)

    @property
    def is_screened(self) -> bool:
        """Whether the cheap tests make a wide search needless. The slope test alone would miss a
        sticker that turns one class."""
        sharp = {name for name, charge in self.screened.items() if not charge.blurred}
        return "words" in sharp or {"slope", "place"} <= sharp

    @property
    def lead(self) -> int | None:
        """The class to aim at: one that a test now suspects, or that of its last conviction."""
        is_named = self.charge.guilt > _SUSPECT and self.charge.target is not None
        return self.charge.target if is_named else self.record.get("lead")

    @property
    def aim(self) -> Aim | None:
        """That of the higher charge if it passes `_SUSPECT`, or else the place test's."""
        if (place := self.screened.get("place")) is None:
            return None
        charge = self.charge if self.charge.guilt > _SUSPECT else place
        if charge.target is None or charge.guilt <= _SUSPECT_BY_PLACE:
            return None
        return Aim(charge.target, sticker=charge is place)


def to_search(
    candidates: Mapping[int, Candidate],
    known: Collection[int],
    number: int,
    share: float,
    rng: torch.Generator,
) -> dict[int, Aim | None]:
    """In order, each with the aim of its search, or None for a wide one.

    `known` are the targets for which the node has searched a neighbour that was plainly guilty.
    """
    left = {n: c for n, c in candidates.items() if not is_settled(c.record, c.charge.guilt)}
    ranked = sorted(left, key=lambda node: -_priority(left[node], number, rng))
    unscreened = [node for node in ranked if not left[node].is_screened]
    new = [node for node in unscreened if not left[node].record["searched"]]
    if first := [*_one_for_each_target(candidates, known), *new]:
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
    suspects = [node for node in ranked if left[node].aim and node not in wide]
    aimed = suspects[: math.ceil(share * len(left))]
    return dict.fromkeys(wide) | {node: left[node].aim for node in aimed}


def _one_for_each_target(candidates: Mapping[int, Candidate], known: Collection[int]) -> list[int]:
    """Of the plainly guilty. Its trigger is evidence for the user and the neighbours, convicts its
    partners, and can be unlearnt."""
    ranked = sorted(candidates.items(), key=lambda item: item[1].charge.guilt)
    guiltiest = {each.charge.target: node for node, each in ranked if each.charge.guilt >= SETTLED}
    return [node for target, node in guiltiest.items() if target not in (None, *known)]


def _priority(candidate: Candidate, number: int, rng: torch.Generator) -> float:
    """It grows with the time since the last search, and with every sign of a backdoor."""
    spread, record = candidate.case.spread, candidate.record
    first, second = closeness(candidate.case.reading.logits).topk(2).values.tolist()
    oddness = float(spread.max() / spread.median()) + first - second
    oddness += 2 * max(candidate.suspicion, record["doubt"])
    luck = 0.75 + float(torch.rand((), generator=rng)) / 2
    return (number - record["searched"]) * oddness**2 * luck
