"""What has arrived for the round, and what was refused. `waiting.py` says who is waited for.

It holds at most one message a neighbour for this round and one for the next, and under a quorum one
that came late. Every method may be called from any thread.
"""

import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

from peerward.core.errors import RunError, Unfinished, listed
from peerward.core.events import Dropped, Event
from peerward.core.machine import is_out_of_memory
from peerward.core.refusal import Refused
from peerward.net.liveness import Cause, State
from peerward.net.messages import Collected, Message, NetworkOptions
from peerward.net.waiting import Arrivals, WaitPolicy
from peerward.study.run_identity import RunIdentity

_TICK = 0.25
# Refusals are counted by sender and reason, under at most this many of those pairs at a time.
_MAX_REFUSAL_KINDS = 256
# Under a quorum, a state is still used if it is at most this many rounds late.
MAX_AGE = 16


class Mailbox:
    """`policy` may be read from any thread. What changes whom it waits for goes through here."""

    def __init__(
        self,
        neighbours: Collection[int],
        rounds: int,
        options: NetworkOptions,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.rounds = rounds
        self.options = options
        self.policy = WaitPolicy(neighbours, rounds, options)
        self.bytes_received = 0
        # A finished run that goes on is started by hand at each site, as a new one is.
        self.is_extension = False
        self.run = RunIdentity(0)
        self._clock = clock
        self._members = set(neighbours)
        self._settled: dict[tuple[int, int], Message | None] = {}
        self._late: dict[int, Message] = {}
        self._refusals: dict[tuple[int | None, str], Dropped] = {}
        self._notes: list[Event] = []
        self._closed = False
        self._failure: str | None = None
        self._changed = threading.Condition()

    @property
    def round(self) -> int:
        return self.policy.round

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """Holds the lock, and then wakes whoever waits."""
        with self._changed:
            yield
            self._changed.notify_all()

    def open(self, number: int) -> None:
        """Moves on to a round, and lets go of all that came before it."""
        with self._changing():
            if number == self.round:
                return
            for sender in self.policy.given_up:
                if message := self._settled.get((sender, self.round)):
                    self._keep_late(message)
            self._settled = {key: m for key, m in self._settled.items() if key[1] >= number}
            self.policy.begin_round(number)

    def screen(self, sender: int, number: int) -> None:
        """Raises unless a message from this sender for this round could still be used."""
        with self._changing():
            if sender not in self._members:
                raise Refused("stranger", f"node {sender} is not a neighbour")
            neighbour = self.policy.neighbours[sender]
            is_far = number > max(self.round, 1) + 1 and not self._stands_in(sender)
            if is_far or number > self.rounds:
                raise Refused("future", f"round {number}, while this node is in {self.round}")
            if number <= neighbour.accepted:
                raise Refused("replay", f"round {number} again, in round {self.round}")
            neighbour.liveness.on(Cause.MESSAGE)
            if number < self.round and not self._takes_late(number):
                raise Refused("late", f"round {number} had closed")
            # A neighbour sends in order, so nothing older is on its way.
            neighbour.has_passed(number - 1)

    def has_room(self, sender: int, number: int) -> bool:
        """The next round's state stays with its sender until this node has let go of the last."""
        with self._changed:
            return number <= self.round or self._stands_in(sender)

    def _stands_in(self, sender: int) -> bool:
        is_open = sender not in self.policy.given_up and (sender, self.round) not in self._settled
        return self.policy.takes_newer and is_open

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
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            with self._changing():
                self._failure = (
                    f"This node ran out of memory while it received a state ({error}). It needs "
                    "room for one state a neighbour. Finished rounds are safe."
                )

    def _settle(self, sender: int, number: int, message: Message | None) -> None:
        with self._changing():
            if sender not in self._members:
                return
            if number < self.round:
                if message:
                    self._keep_late(message)
                return
            used_in = self.round if self._stands_in(sender) else number
            is_new = self.policy.neighbours[sender].accepted < number
            if is_new and used_in <= max(self.round, 1) + 1:
                self._settled[sender, used_in] = message
                self.policy.delivered(sender, number, used_in)

    def _takes_late(self, number: int) -> bool:
        return self.options.quorum is not None and number >= self.round - MAX_AGE

    def _keep_late(self, message: Message) -> None:
        if not self._takes_late(message.round):
            self.refuse(message.sender, Refused("late", f"round {message.round} had closed"))
            return
        neighbour = self.policy.neighbours[message.sender]
        neighbour.accepted = max(neighbour.accepted, message.round)
        if message.state:
            self._late[message.sender] = message

    def set_members(self, neighbours: Collection[int]) -> None:
        with self._changed:
            for node in neighbours:
                if node not in self._members:
                    self.policy.add(node, self._clock())
            self._members = set(neighbours)
            for node in self.policy.neighbours.keys() - self._members:
                self.discard(node)

    @property
    def down(self) -> set[int]:
        """The neighbours that do not answer, without those that a roster has moved elsewhere."""
        return self.policy.in_state(State.DOWN) & self._members

    def discard(self, sender: int) -> None:
        """Nothing that has come from this sender will be used."""
        with self._changed:
            self._settled = {key: m for key, m in self._settled.items() if key[0] != sender}
            self._late.pop(sender, None)
            self.lost(sender)

    def count_received(self, size: int) -> None:
        with self._changed:
            self.bytes_received += size

    def note(self, event: Event) -> None:
        """Keeps an event from a transport's thread for the node's log."""
        with self._changed:
            if len(self._notes) < _MAX_REFUSAL_KINDS:
                self._notes.append(event)

    def notes(self) -> list[Event]:
        """Those since the last call."""
        with self._changed:
            notes, self._notes = self._notes, []
        return notes

    def refuse(self, sender: int | None, refusal: Refused) -> None:
        with self._changed:
            if len(self._refusals) >= _MAX_REFUSAL_KINDS and sender not in self.policy.neighbours:
                sender = None
            key = (sender, refusal.reason)
            self._refusals.setdefault(key, Dropped(*key, refusal.detail[:500])).count += 1

    def refusals(self) -> list[Dropped]:
        """Those since the last call."""
        with self._changed:
            counts, self._refusals = list(self._refusals.values()), {}
        return counts

    def heard(self, sender: int, hops: int = 0, position: int = 0) -> None:
        """Takes a sign of life."""
        with self._changing():
            if sender in self._members:
                self.policy.greeted(sender, hops, position)

    def lost(self, sender: int, cause: Cause = Cause.GOODBYE) -> None:
        with self._changing():
            self.policy.neighbours[sender].liveness.on(cause)

    def allow_startup(self, seconds: float) -> None:
        """For this long, no clock runs against a neighbour that has not come up."""
        with self._changed:
            self.policy.begin_startup(self._clock() + seconds)

    def see_frontier(self, frontier: int) -> None:
        with self._changed:
            self.policy.see_frontier(frontier)

    def await_all(self) -> None:
        with self._changed:
            self.policy.await_all()

    def has_sent_lately(self, sender: int) -> bool:
        return self.policy.neighbours[sender].accepted >= max(1, self.round - 2)

    def wait_for_round(self, sender: int, number: int) -> None:
        """For a sender whose next message is for this round, and so for none before it."""
        with self._changed:
            self.policy.neighbours[sender].has_passed(number - 1)
            self._changed.notify_all()
            self._changed.wait_for(lambda: self.round >= number or self._closed)

    def close(self) -> None:
        """No further round will be opened, so nobody is to wait for one."""
        with self._changing():
            self._closed = True

    def collect(
        self, senders: Collection[int], tick: Callable[[frozenset[int]], None] | None = None
    ) -> Collected:
        """Waits until each sender has answered or is given up. `tick` is told who has not."""
        while True:
            with self._changed:
                if self._failure:
                    raise RunError(self._failure)
                if not self.must_wait(senders):
                    return self._outcome(senders)
                began = self._clock()
                self._changed.wait(min(_TICK, self.policy.grace_left or _TICK))
                # Time for which this process was suspended must not count against a neighbour.
                self.wait(min(self._clock() - began, 4 * _TICK))
            if tick:
                tick(self.policy.awaited)

    def must_wait(self, senders: Collection[int]) -> bool:
        """Raises once the node has been paused for `network.startup` in this round."""
        with self._changed:
            policy, awaited = self.policy, self.pending(senders)
            if policy.is_paused and policy.paused_for >= self.options.startup:
                lacking = f"node {listed(sorted(awaited))}" if awaited else "more sites"
                raise Unfinished(
                    f"Node {self.run.node} stops unfinished. It has waited for {lacking} for "
                    f"{self.options.startup:g} s, as 'attendance' asks for {policy.attendance} "
                    "sites. Finished rounds are safe. Resume it when the others are up, or lower "
                    "'attendance'."
                )
            return bool(awaited) or policy.is_paused

    def pending(self, senders: Collection[int]) -> frozenset[int]:
        """Those of the senders that are still waited for in this round."""
        with self._changed:
            return self.policy.pending(senders, self._arrivals())

    def wait(self, seconds: float) -> None:
        """Counts this time against the senders that are pending."""
        with self._changed:
            self.policy.wait(seconds, self._clock(), self._arrivals())

    def _arrivals(self) -> Arrivals:
        return {
            sender: bool(message and message.state)
            for (sender, number), message in self._settled.items()
            if number == self.round
        }

    def forget_late(self, collected: Collected) -> None:
        """A late state is used once, and not at all after a newer one."""
        with self._changed:
            for sender, message in collected.messages.items():
                if sender in self._late and self._late[sender].round <= message.round:
                    del self._late[sender]

    def _outcome(self, senders: Collection[int]) -> Collected:
        outcome = Collected()
        for sender in sorted(senders):
            message = self._settled.get((sender, self.round))
            if message:
                self.policy.given_up.pop(sender, None)  # It came while others were awaited.
            if not (message and message.state):
                message = self._late.get(sender, message)
            if message:
                outcome.messages[sender] = message
            else:
                outcome.missing[sender] = self.policy.given_up.get(sender, "invalid")
        return outcome
