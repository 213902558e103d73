"""Brings the sites to one model, bit for bit, in rounds without training.

Averaging brings the sites near each other, but need never make them equal. So once all the states
that a site has accepted are very near its own, it takes the one with the lowest digest. The model
that most sites have then *leads*: those that took it keep it, any other site takes it once it is
very near, and the rest go on averaging. Two models that were both kept could stay apart for ever.
Where a majority agrees already, no state that comes in the closing rounds is mixed in.

A site's model becomes *final* when all the others seem to hold it, or when its closing rounds are
over. Only final models count toward the outcome, so no site can change its mind afterwards.
"""

import hashlib
from collections import Counter
from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from peerward.core.blocks import Room, weighted_sum
from peerward.core.verdict import Verdict
from peerward.defences import mixing
from peerward.peer.memory import Memory
from peerward.peer.participation import Participation
from peerward.study.outcome import Outcome, is_refused, outcome_of

# A state is near within this share of the site's largest update, or of float32's rounding.
_NEAR = 0.02
_ROUNDING = 1e-6
# A running statistic is near within this share of its own value.
_NEAR_STATISTIC = 0.01
# Sites that hold one model stay this many rounds, so that a site which they refuse can get it too.
_LINGER = 8


class Closing:
    def __init__(self, memory: Memory, site: Participation) -> None:
        self._memory = memory
        self._site = site
        self._schema = memory.spec.models.schema
        self._rounds_matched = 0
        self._is_level = False
        # This is the digest of the state that the site took in its last round, if it took one.
        self._taken: str | None = None
        self._has_heard = True
        self.is_final = False
        if site.before.is_final and site.before.digest == self.digest(memory.state.vector):
            site.board.update(digest=site.before.digest, is_final=True)
            # A run that failed closes further, if it has rounds left for that.
            is_spent = memory.closing_rounds_done >= memory.spec.closing_rounds
            self.is_final = is_spent or not site.is_rerun or self.outcome().is_one_model
            site.board.update(is_final=self.is_final)

    def digest(self, vector: Tensor) -> str:
        """SHA-256 of the shared floats as the model holds them."""
        total, constants = hashlib.sha256(), self._memory.mixer.constants
        for entry in self._schema.floats:
            if entry not in constants:
                values = vector[entry.span].to("cpu", entry.dtype).contiguous()
                total.update(values.view(torch.uint8).numpy().data)
        return total.hexdigest()

    def next_state(
        self,
        own: Tensor,
        mixed: Tensor,
        inbox: Mapping[int, Tensor],
        verdicts: Mapping[int, Verdict],
        room: Room,
    ) -> Tensor:
        """The state after a closing round in which the rule has given `mixed`."""
        mixer = self._memory.mixer
        accepted = {
            node: mixing.with_own(state, own, mixer.constants)
            for node, state in inbox.items()
            if mixer.rule.audits == "none" or _has_passed(verdicts.get(node))
        }
        near = {node: state for node, state in accepted.items() if self._is_near(state, own)}
        self._has_heard = bool(inbox)
        self._is_level = len(near) == len(accepted)
        near[self._memory.spec.id] = own
        digests = {node: self.digest(state) for node, state in (accepted | near).items()}
        leader, holders = self._leader(digests, inbox.keys())
        self._taken = self._choose({node: digests[node] for node in near}, leader, holders)
        by_digest = {digests[node]: state for node, state in (accepted | near).items()}
        if self._taken:
            return by_digest[self._taken]
        if holders > 1 and leader in by_digest and leader != digests[self._memory.spec.id]:
            return self._toward(by_digest[leader], mixed, room)
        return mixed

    def _toward(self, leader: Tensor, mixed: Tensor, room: Room) -> Tensor:
        """Averaging alone is slow along a path. This adds less than taking a near state could."""
        radius = self._radius(mixed)
        gap = self._schema.distance(leader, mixed)
        if not gap:
            return mixed
        share = radius / (radius + gap)
        result = mixed if mixed is room.result else self._schema.blank(mixed.device)
        return weighted_sum([mixed, leader], [1 - share, share], Room(room.seed, result))

    def _leader(self, digests: dict[int, str], senders: Collection[int]) -> tuple[str, int]:
        """The commonest digest, and how many hold it. A state that has just come from one of the
        `senders` is newer than its status."""
        site = self._site
        statuses, gone, members = site.statuses, site.gone, len(site.members)
        told = {
            node: status.digest
            for node, status in statuses.items()
            if status.digest and node not in senders and (status.is_final or node not in gone)
            if not is_refused(node, site.board.own, statuses, members)
        }
        holders = Counter((told | digests).values())
        return min(holders.items(), key=lambda each: (-each[1], each[0]))

    def _choose(self, near: Mapping[int, str], leader: str, holders: int) -> str | None:
        """Which digest to take, of those of the site's own state and the ones near it."""
        if holders == 1:
            return min(near.values()) if self._is_level and len(near) > 1 else None
        # Two sites with the same neighbours can be equal long before they are near the rest.
        is_chance = leader == near[self._memory.spec.id] != self._taken and not self._is_level
        is_majority = 2 * holders > len(self._site.members)
        return leader if leader in near.values() and (is_majority or not is_chance) else None

    def _radius(self, own: Tensor) -> float:
        size = self._schema.length(own)
        return max(_NEAR * self._memory.largest_update, _ROUNDING * size)

    def _is_near(self, state: Tensor, own: Tensor) -> bool:
        schema = self._schema
        if schema.distance(state, own) > self._radius(own):
            return False
        return not schema.statistics or torch.allclose(
            schema.statistics_of(state), schema.statistics_of(own), _NEAR_STATISTIC, _ROUNDING
        )

    def outcome(self, only_final: bool = True) -> Outcome:
        site = self._site
        return outcome_of(site.board.own, site.members, site.statuses, site.gone, only_final)

    def knows_this_round(self) -> bool:
        """Whether another round is of use yet. Rounds can be far quicker than statuses travel."""
        site, statuses = self._site, self._site.statuses
        if not self._is_level or self.outcome(only_final=False).all_match:
            return True
        return all(
            each in statuses
            and (statuses[each].message >= site.board.own.message or statuses[each].is_final)
            for each in site.members - site.gone - {site.board.own.site}
            if each not in statuses or not statuses[each].has_left
        )

    def decide(self, rounds_done: int, neighbours_have_finished: bool) -> None:
        """Decides whether the model is final, after a closing round."""
        found, site = self.outcome(only_final=False), self._site
        self._rounds_matched = self._rounds_matched + 1 if found.all_match else 0
        waiting = [each for each in found.refused if site.board.is_up(each)]
        has_matched = self._rounds_matched > (_LINGER if set(waiting) - site.gone else 0)
        is_over = neighbours_have_finished and not self._has_heard
        self.is_final = has_matched or is_over or rounds_done >= self._memory.spec.closing_rounds

    def announce(self) -> None:
        self._site.board.update(is_final=True)
        self._site.save()

    def knows_outcome(self) -> bool:
        """A site that is still training beside this one's closing rounds is not waited for."""
        statuses, last_trained = self._site.statuses, self._memory.counter.finished
        first = last_trained.message - last_trained.closing + 1
        return all(
            each in statuses
            and (
                statuses[each].has_left
                or (not statuses[each].digest and statuses[each].message >= first)
            )
            for each in self.outcome().unclosed
        )


def _has_passed(verdict: Verdict | None) -> bool:
    return verdict is not None and not verdict.refused and verdict.weight != 0
