"""What has arrived for the round, who is still worth waiting for, and what was refused.

It holds at most one message a neighbour for this round and one for the next. Every method may be
called from any thread.
"""

import threading
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass

from peerward.net.messages import Collected, Message, NetworkOptions
from peerward.net.refusal import Refused

_TICK = 0.25
# Refusals are counted by sender and reason, under at most this many of those pairs at a time.
_MAX_REFUSAL_KINDS = 256


@dataclass
class _Peer:
    accepted: int = 0  # The last round for which its message was settled.
    passed: int = 0  # It will send nothing more for rounds up to this one.
    down: bool = False
    quiet: bool = False  # It missed a deadline and has sent no state since.
    starting: bool = False  # It has not come up yet, or waits for a node that has not.
    silence: float = 0.0
    waited: float = 0.0


@dataclass
class RefusalCount:
    sender: int | None
    reason: str
    detail: str
    count: int = 0


class Mailbox:
    def __init__(self, neighbours: Collection[int], rounds: int, options: NetworkOptions) -> None:
        self.round = 0
        self.rounds = rounds
        self.options = options
        self._peers = {node: _Peer() for node in neighbours}
        self._settled: dict[tuple[int, int], Message | None] = {}
        self._refusals: dict[tuple[int | None, str], RefusalCount] = {}
        self._awaited: set[int] = set()
        self._given_up: dict[int, str] = {}
        self._startup_ends = 0.0
        self._closed = False
        self._changed = threading.Condition()

    def open(self, number: int) -> None:
        """Moves on to a round, and lets go of all that came before it."""
        with self._changed:
            if number == self.round:
                return
            for sender in self._given_up:
                if self._settled.get((sender, self.round)):
                    self.refuse(sender, Refused("late", f"round {self.round} had closed"))
            self.round = number
            self._given_up = {}
            self._settled = {key: m for key, m in self._settled.items() if key[1] >= number}
            for peer in self._peers.values():
                peer.waited = 0.0
            self._changed.notify_all()

    def screen(self, sender: int, number: int) -> None:
        """Raises unless a message from this sender for this round could still be used."""
        with self._changed:
            peer = self._peers.get(sender)
            if peer is None:
                raise Refused("stranger", f"node {sender} is not a neighbour")
            if number > min(max(self.round, 1) + 1, self.rounds):
                raise Refused("future", f"round {number}, while this node is in {self.round}")
            if number <= peer.accepted:
                raise Refused("replay", f"round {number} again, in round {self.round}")
            peer.quiet = False
            if number < self.round:
                raise Refused("late", f"round {number} had closed")
            # A neighbour sends in order, so nothing older is on its way.
            peer.passed = max(peer.passed, number - 1)
            self._changed.notify_all()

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
                self.deliver(decode())
            except Refused:
                self.give_up(sender, number)
                raise
        except Refused as refusal:
            self.refuse(sender, refusal)

    def _settle(self, sender: int, number: int, message: Message | None) -> None:
        with self._changed:
            peer = self._peers[sender]
            if number < self.round:
                if message:
                    self.refuse(sender, Refused("late", f"round {number} had closed"))
            elif peer.accepted < number <= max(self.round, 1) + 1:
                self._settled[sender, number] = message
                peer.accepted = number
                self._changed.notify_all()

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

    def heard(self, sender: int, starting: bool = False, position: int = 0) -> None:
        """A sign of life. A neighbour two rounds on has stopped waiting for this node."""
        with self._changed:
            peer = self._peers[sender]
            peer.down, peer.silence, peer.starting = False, 0.0, starting
            peer.passed = max(peer.passed, position - 2)
            self._changed.notify_all()

    def lost(self, sender: int, was_up: bool = True) -> None:
        with self._changed:
            self._peers[sender].down = True
            self._peers[sender].starting &= not was_up
            self._changed.notify_all()

    def allow_startup(self, seconds: float) -> None:
        """For this long, no clock runs against a neighbour that has not come up."""
        with self._changed:
            self._startup_ends = time.monotonic() + seconds
            for peer in self._peers.values():
                peer.starting = True

    def end_startup(self) -> None:
        self._startup_ends = 0.0

    def excused(self, sender: int) -> bool:
        return self._peers[sender].starting and time.monotonic() < self._startup_ends

    def is_down(self, sender: int) -> bool:
        return self._peers[sender].down and not self.excused(sender)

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
                self._awaited = {sender for sender in senders if self._pending(sender)}
                if not self._awaited:
                    return self._outcome(senders)
                began = time.monotonic()
                self._changed.wait(_TICK)
                # Capped, so that time for which this process was suspended counts against nobody.
                passed = min(time.monotonic() - began, 4 * _TICK)
                for sender in self._awaited:
                    if not self.excused(sender):
                        self._peers[sender].silence += passed
                        self._peers[sender].waited += passed
            if tick:
                tick(self.awaited())

    def _pending(self, sender: int) -> bool:
        peer, deadline = self._peers[sender], self.options.deadline
        if sender in self._given_up or (sender, self.round) in self._settled:
            return False
        peer.down |= peer.silence > self.options.patience
        peer.quiet |= deadline is not None and peer.waited > deadline
        if self.is_down(sender):
            self._given_up[sender] = "down"
        elif peer.quiet or peer.passed >= self.round:
            self._given_up[sender] = "late"
        return sender not in self._given_up

    def _outcome(self, senders: Collection[int]) -> Collected:
        outcome = Collected()
        for sender in sorted(senders):
            if message := self._settled.get((sender, self.round)):
                outcome.messages[sender] = message
                self._given_up.pop(sender, None)  # It came while others were awaited.
            else:
                outcome.missing[sender] = self._given_up.get(sender, "invalid")
        return outcome
