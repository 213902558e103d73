"""What has arrived for the round, who is still worth waiting for, and what was refused.

It holds at most one message a neighbour for this round and one for the next, and under a quorum one
that came late. Every method may be called from any thread.
"""

import math
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from peerward.core.errors import RunError
from peerward.net.liveness import MAX_HOPS, Cause, Liveness, State
from peerward.net.messages import Collected, Message, NetworkOptions
from peerward.net.refusal import Refused

_TICK = 0.25
# Refusals are counted by sender and reason, under at most this many of those pairs at a time.
_MAX_REFUSAL_KINDS = 256
# Under a quorum, a state is still used if it is at most this many rounds late.
MAX_AGE = 16


@dataclass
class _Peer:
    liveness: Liveness
    accepted: int = 0  # This is the last round for which its message was settled.
    passed: int = 0  # It will send nothing more for rounds up to this one.
    late: Message | None = None
    member: bool = True


@dataclass
class RefusalCount:
    sender: int | None
    reason: str
    detail: str
    count: int = 0


class Mailbox:
    def __init__(
        self,
        neighbours: Collection[int],
        rounds: int,
        options: NetworkOptions,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._clock = clock
        self.round = 0
        self.rounds = rounds
        self.options = options
        self._peers = {node: _Peer(Liveness(options)) for node in neighbours}
        self._settled: dict[tuple[int, int], Message | None] = {}
        self._refusals: dict[tuple[int | None, str], RefusalCount] = {}
        self._awaited: set[int] = set()
        self._given_up: dict[int, str] = {}
        # The peer sets these: the neighbours that a quorum is counted among, if there is to be one.
        self.trusted: Collection[int] = ()
        self._grace_left: float | None = None
        # Neighbours that go on by a quorum can outrun any round that this node skips to. The next
        # state that one of them sends then stands in for the one that was missed.
        self.takes_newer = False
        self.bytes_received = 0
        self._notes: list[tuple[str, dict[str, Any]]] = []
        # A finished run that goes on is started by hand at each site, as a new one is.
        self.is_extension = False
        self._startup_ends = math.inf
        self._closed = False
        self._failure: str | None = None
        self._changed = threading.Condition()

    def open(self, number: int) -> None:
        """Moves on to a round, and lets go of all that came before it."""
        with self._changed:
            if number == self.round:
                return
            for sender in self._given_up:
                if message := self._settled.get((sender, self.round)):
                    self._keep_late(message)
            self.round = number
            self._given_up, self._grace_left = {}, None
            self._settled = {key: m for key, m in self._settled.items() if key[1] >= number}
            for peer in self._peers.values():
                peer.liveness.begin_round()
            self._changed.notify_all()

    def screen(self, sender: int, number: int) -> None:
        """Raises unless a message from this sender for this round could still be used."""
        with self._changed:
            peer = self._peers.get(sender)
            if peer is None or not peer.member:
                raise Refused("stranger", f"node {sender} is not a neighbour")
            is_far = number > max(self.round, 1) + 1 and not self._stands_in(sender)
            if is_far or number > self.rounds:
                raise Refused("future", f"round {number}, while this node is in {self.round}")
            if number <= peer.accepted:
                raise Refused("replay", f"round {number} again, in round {self.round}")
            peer.liveness.on(Cause.MESSAGE)
            if number < self.round and not self._takes_late(number):
                raise Refused("late", f"round {number} had closed")
            # A neighbour sends in order, so nothing older is on its way.
            peer.passed = max(peer.passed, number - 1)
            self._changed.notify_all()

    def has_room(self, sender: int, number: int) -> bool:
        """The next round's state stays with its sender until this node has let go of the last."""
        with self._changed:
            return number <= self.round or self._stands_in(sender)

    def _stands_in(self, sender: int) -> bool:
        is_open = sender not in self._given_up and (sender, self.round) not in self._settled
        return self.takes_newer and is_open

    def deliver(self, message: Message) -> None:
        self._settle(message.sender, message.round, message)

    def give_up(self, sender: int, number: int) -> None:
        """The sender's message for the round is unusable, and no other will be waited for."""
        self._settle(sender, number, None)

    def accept(self, sender: int, number: int, decode: Callable[[], Message]) -> None:
        """Screens, decodes and delivers a message that has come whole, or records why not."""
        try:
            self.screen(sender, number)
            try:
                with self.receiving():
                    self.deliver(decode())
            except Refused:
                self.give_up(sender, number)
                raise
        except Refused as refusal:
            self.refuse(sender, refusal)

    @contextmanager
    def receiving(self) -> Iterator[None]:
        """Running out of memory in here is this node's failure and not the sender's. It happens in
        a transport's thread, so it is kept for `collect` to raise."""
        try:
            yield
        except (MemoryError, torch.OutOfMemoryError) as error:
            with self._changed:
                self._failure = (
                    f"This node ran out of memory while it received a state ({error}). It needs "
                    "room for one state a neighbour. Finished rounds are safe."
                )
                self._changed.notify_all()

    def _settle(self, sender: int, number: int, message: Message | None) -> None:
        with self._changed:
            peer = self._peers[sender]
            if not peer.member:
                return
            if number < self.round:
                if message:
                    self._keep_late(message)
                return
            used_in = self.round if self._stands_in(sender) else number
            if peer.accepted < number and used_in <= max(self.round, 1) + 1:
                self._settled[sender, used_in] = message
                peer.accepted = number
                if sender not in self._given_up:
                    peer.liveness.delivered(used_in)
                self._changed.notify_all()

    def _takes_late(self, number: int) -> bool:
        return self.options.quorum is not None and number >= self.round - MAX_AGE

    def _keep_late(self, message: Message) -> None:
        peer = self._peers[message.sender]
        if self._takes_late(message.round):
            peer.accepted = max(peer.accepted, message.round)
            peer.late = message if message.state else peer.late
        else:
            self.refuse(message.sender, Refused("late", f"round {message.round} had closed"))

    def set_members(self, neighbours: Collection[int]) -> None:
        """Nobody waits for a new neighbour until it has answered, unless all are starting."""
        with self._changed:
            for node in neighbours:
                if node not in self._peers or not self._peers[node].member:
                    starting = self.round <= 1 and self._clock() < self._startup_ends < math.inf
                    state = State.STARTING if starting else State.DOWN
                    self._peers = self._peers | {node: _Peer(Liveness(self.options, state))}
            for node in self._peers.keys() - set(neighbours):
                self._peers[node].member = False
                self.discard(node)

    def discard(self, sender: int) -> None:
        """Nothing that has come from this sender will be used."""
        with self._changed:
            self._settled = {key: m for key, m in self._settled.items() if key[0] != sender}
            self._peers[sender].late = None
            self.lost(sender)

    def count_received(self, size: int) -> None:
        with self._changed:
            self.bytes_received += size

    def note(self, kind: str, **data: Any) -> None:
        """An event for the node's log, from a transport's thread."""
        with self._changed:
            if len(self._notes) < _MAX_REFUSAL_KINDS:
                self._notes.append((kind, data))

    def notes(self) -> list[tuple[str, dict[str, Any]]]:
        """Those since the last call."""
        with self._changed:
            notes, self._notes = self._notes, []
        return notes

    def refuse(self, sender: int | None, refusal: Refused) -> None:
        with self._changed:
            if len(self._refusals) >= _MAX_REFUSAL_KINDS and sender not in self._peers:
                sender = None
            key = (sender, refusal.reason)
            self._refusals.setdefault(key, RefusalCount(*key, refusal.detail[:500])).count += 1

    def refusals(self) -> list[RefusalCount]:
        """Those since the last call."""
        with self._changed:
            counts, self._refusals = list(self._refusals.values()), {}
        return counts

    def heard(self, sender: int, hops: int = 0, position: int = 0) -> None:
        """A sign of life. A neighbour two rounds on has stopped waiting for this node."""
        with self._changed:
            peer = self._peers[sender]
            if not peer.member:
                return
            peer.liveness.greeted(position, hops)
            peer.passed = max(peer.passed, position - 2)
            self._changed.notify_all()

    def lost(self, sender: int, cause: Cause = Cause.GOODBYE) -> None:
        with self._changed:
            self._peers[sender].liveness.on(cause)
            self._changed.notify_all()

    def allow_startup(self, seconds: float) -> None:
        """For this long, no clock runs against a neighbour that has not come up."""
        with self._changed:
            self._startup_ends = self._clock() + seconds
            for peer in self._peers.values():
                peer.liveness.begin_startup()

    def end_startup(self) -> None:
        with self._changed:
            self._startup_ends = math.inf
            for peer in self._peers.values():
                peer.liveness.end_startup()

    def await_all(self) -> None:
        """There is no quorum from now on, and those that it left behind are waited for again."""
        with self._changed:
            self.trusted = ()
            for peer in self._peers.values() if self.options.quorum else ():
                peer.liveness.on(Cause.MESSAGE)

    def has_sent_lately(self, sender: int) -> bool:
        return self._peers[sender].accepted >= max(1, self.round - 2)

    def in_state(self, state: State) -> set[int]:
        return {node for node, peer in self._peers.items() if peer.liveness.state is state}

    def starting_hops(self) -> int:
        """How many edges away the nearest node is that has not come up, or 0 if none is known."""
        if self.in_state(State.STARTING):
            return 1
        claims = [self._peers[node].liveness.hops for node in self.in_state(State.UP)]
        return min((hops + 1 for hops in claims if 0 < hops < MAX_HOPS), default=0)

    def awaited(self) -> frozenset[int]:
        with self._changed:
            return frozenset(self._awaited)

    def wait_for_round(self, sender: int, number: int) -> None:
        """For a sender whose next message is for this round, and so for none before it."""
        with self._changed:
            self._peers[sender].passed = max(self._peers[sender].passed, number - 1)
            self._changed.notify_all()
            self._changed.wait_for(lambda: self.round >= number or self._closed)

    def close(self) -> None:
        """No further round will be opened, so nobody is to wait for one."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def collect(
        self, senders: Collection[int], tick: Callable[[frozenset[int]], None] | None = None
    ) -> Collected:
        """Waits until each sender has answered or is given up. `tick` is told who has not."""
        while True:
            with self._changed:
                if self._failure:
                    raise RunError(self._failure)
                if not self.pending(senders):
                    return self._outcome(senders)
                began = self._clock()
                self._changed.wait(min(_TICK, self._grace_left or _TICK))
                # Time for which this process was suspended must not count against a neighbour.
                self.wait(min(self._clock() - began, 4 * _TICK))
            if tick:
                tick(self.awaited())

    def pending(self, senders: Collection[int]) -> frozenset[int]:
        """Those of the senders that are still waited for in this round."""
        with self._changed:
            if self._grace_left is None and self._has_quorum():
                self._grace_left = self.options.grace
            self._awaited = {sender for sender in senders if self._is_pending(sender)}
            return frozenset(self._awaited)

    def _has_quorum(self) -> bool:
        if self.options.quorum is None:
            return False
        messages = [self._settled.get((node, self.round)) for node in self.trusted]
        arrived = sum(bool(message and message.state) for message in messages)
        living = len(set(self.trusted) - self.in_state(State.DOWN))
        return arrived >= max(1, self.options.quorum * living - 1e-9)

    def wait(self, seconds: float) -> None:
        """Counts this time against the senders that are pending."""
        with self._changed:
            if self._clock() >= self._startup_ends:
                self.end_startup()
            if self._grace_left is not None:
                self._grace_left = max(0.0, self._grace_left - seconds)
            for sender in self._awaited:
                if (sender, self.round) not in self._settled:
                    self._peers[sender].liveness.wait(seconds, self.round)

    def _is_pending(self, sender: int) -> bool:
        peer = self._peers[sender]
        if sender in self._given_up or (sender, self.round) in self._settled:
            return False
        # A node that has adopted a neighbour's numbering may be past everybody's last round.
        passed = peer.accepted if self.takes_newer else peer.passed
        over = passed >= self.round or self.round > self.rounds
        if self._grace_left == 0:
            over = True
            peer.liveness.on(Cause.DEADLINE)
        if reason := peer.liveness.why_not_awaited or ("late" if over else ""):
            self._given_up[sender] = reason
        return not reason

    def forget_late(self, collected: Collected) -> None:
        """A late state is used once, and not at all after a newer one."""
        with self._changed:
            for sender, message in collected.messages.items():
                peer = self._peers[sender]
                if peer.late and peer.late.round <= message.round:
                    peer.late = None

    def _outcome(self, senders: Collection[int]) -> Collected:
        outcome = Collected()
        for sender in sorted(senders):
            peer, message = self._peers[sender], self._settled.get((sender, self.round))
            if message:
                self._given_up.pop(sender, None)  # It came while others were awaited.
            if peer.late and not (message and message.state):
                message = peer.late
            if message:
                outcome.messages[sender] = message
            else:
                outcome.missing[sender] = self._given_up.get(sender, "invalid")
        return outcome
