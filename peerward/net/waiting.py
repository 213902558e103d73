"""Whom a node waits for in a round, as a policy with no I/O, no lock and no clock.

A node waits for a neighbour's message until one of these holds:

- The message has come, whether or not it is usable.
- The neighbour is late, down or finished. `liveness.py` says when it is.
- The neighbour has gone past this round, so that no message for it will come.
- A quorum of the trusted neighbours has arrived, and the grace after that is over.

A neighbour that has been given up is not waited for again in that round. While sites are still
being started, no clock runs against one that has not come up.

A site gives up nobody while too few sites are training or have finished. It is then *paused*.
"""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

from peerward.net.liveness import MAX_HOPS, Cause, Liveness, State
from peerward.net.messages import NetworkOptions

# For each neighbour whose message of this round has come, whether it holds a state.
Arrivals = Mapping[int, bool]


def majority_round(positions: list[int]) -> int:
    """The latest round that more than half of these have come to."""
    return sorted(positions)[(len(positions) - 1) // 2] if positions else 0


def all_near(positions: list[int], number: int) -> bool:
    """Whether there are several, and all are in step with this round, which allows one less."""
    return len(positions) > 1 and min(positions) >= number - 1


def startup_seconds(options: NetworkOptions, is_back: bool) -> float:
    """How long a site waits for its neighbours to come up. Those of a site that `is_back` have
    been up before, and may have finished since."""
    return min(options.startup, options.patience) if is_back else options.startup


@dataclass
class Neighbour:
    liveness: Liveness
    # This is the last round for which its message was taken.
    accepted: int = 0
    # It will send nothing more for rounds up to this one.
    passed: int = 0
    # This is the round that it was in when it was first heard, or 0 if it never was.
    first_position: int = 0

    def has_passed(self, number: int) -> None:
        self.passed = max(self.passed, number)


class WaitPolicy:
    def __init__(
        self, neighbours: Collection[int], last_round: int, options: NetworkOptions
    ) -> None:
        self.round = 0
        self.last_round = last_round
        # This is replaced and never edited, as other threads read it without a lock.
        self.neighbours = {node: Neighbour(Liveness(options)) for node in neighbours}
        self.awaited: frozenset[int] = frozenset()
        # This says why each is no longer waited for in this round: late, down or finished.
        self.given_up: dict[int, str] = {}
        # A quorum is counted among these. With none, there is no quorum.
        self.trusted: Collection[int] = ()
        # Neighbours that go on by a quorum can outrun any round that this node skips to. The next
        # state that one of them sends then stands in for the one that was missed.
        self.takes_newer = False
        self.grace_left: float | None = None
        # This many sites, with this one, must be training or have finished.
        self.attendance = 1
        # This counts those of them that are not neighbours.
        self.present_elsewhere: Callable[[], int] = lambda: 0
        self.is_paused = False
        self.paused_for = 0.0
        self._options = options
        self._startup_ends = math.inf

    def begin_round(self, number: int) -> None:
        self.round = number
        self.given_up = {}
        self.grace_left = None
        self.is_paused = False
        self.paused_for = 0.0
        for neighbour in self.neighbours.values():
            neighbour.liveness.begin_round()

    def add(self, node: int, now: float) -> None:
        """Nobody waits for a new neighbour until it has answered, unless all are starting. Once
        this node has said that all are up, its other neighbours would not wait with it."""
        is_starting = self.round <= 1 and now < self._startup_ends < math.inf
        is_starting &= self.starting_hops() > 0 or not self.in_state(State.UP)
        liveness = Liveness(self._options, State.STARTING if is_starting else State.DOWN)
        self.neighbours = self.neighbours | {node: Neighbour(liveness)}

    def greeted(self, sender: int, hops: int, position: int) -> None:
        """A neighbour two rounds on has stopped waiting for this node."""
        neighbour = self.neighbours[sender]
        neighbour.first_position = neighbour.first_position or position
        neighbour.liveness.greeted(position, hops)
        neighbour.has_passed(position - 2)

    @property
    def has_come_late(self) -> bool:
        """Whether the run had begun before this site came up. A site that was there from the start
        is no newcomer, however long its first round takes. One neighbour of several is not
        believed, or it could make a site take its model unaudited."""
        positions = [each.first_position for each in self.neighbours.values()]
        late = sum(position > 1 for position in positions)
        return late > positions.count(1) and (late > 1 or 2 * late > len(positions))

    def delivered(self, sender: int, number: int, used_in: int) -> None:
        """Its message of round `number` has been taken for the round `used_in`."""
        self.neighbours[sender].accepted = number
        if sender not in self.given_up:
            self.neighbours[sender].liveness.delivered(used_in)

    def begin_startup(self, ends: float) -> None:
        self._startup_ends = ends
        for neighbour in self.neighbours.values():
            neighbour.liveness.begin_startup()

    def see_frontier(self, frontier: int) -> None:
        """Once most neighbours have gone on without a site that has not come up, so does this."""
        if frontier >= self.round + 2:
            self._end_startup()

    def _end_startup(self) -> None:
        self._startup_ends = math.inf
        for neighbour in self.neighbours.values():
            neighbour.liveness.end_startup()

    def await_all(self) -> None:
        """There is no quorum from now on, and those that it left behind are waited for again."""
        self.trusted = ()
        if self._options.quorum:
            for neighbour in self.neighbours.values():
                neighbour.liveness.on(Cause.MESSAGE)

    def in_state(self, state: State) -> set[int]:
        return {node for node, each in self.neighbours.items() if each.liveness.state is state}

    def starting_hops(self) -> int:
        """How many edges away the nearest node is that has not come up, or 0 if none is known."""
        if self.in_state(State.STARTING):
            return 1
        claims = [self.neighbours[node].liveness.hops for node in self.in_state(State.UP)]
        return min((hops + 1 for hops in claims if 0 < hops < MAX_HOPS), default=0)

    def pending(self, senders: Collection[int], arrivals: Arrivals) -> frozenset[int]:
        """Those of the senders that are still waited for. The others are given up, or have come."""
        if self.grace_left is None and self._has_quorum(arrivals):
            self.grace_left = self._options.grace
        lacking = set(senders) - arrivals.keys() - self.given_up.keys()
        for sender in lacking:
            if reason := self._reason_to_give_up(self.neighbours[sender]):
                self.given_up[sender] = reason
        self.is_paused = self.attendance > 1 and self.present(arrivals) < self.attendance
        if self.is_paused:
            self.given_up = {n: why for n, why in self.given_up.items() if why == "finished"}
        self.awaited = frozenset(set(senders) - arrivals.keys() - self.given_up.keys())
        return self.awaited

    def present(self, arrivals: Arrivals) -> int:
        """The sites that are training or have finished, with this one. Those elsewhere count only
        beside a neighbour, as all news of them comes through one."""
        beside = sum(n in arrivals or self._is_present(each) for n, each in self.neighbours.items())
        return 1 + beside + (self.present_elsewhere() if beside else 0)

    def _is_present(self, neighbour: Neighbour) -> bool:
        """One that is late counts once it has sent anything, as it may never call `sync`."""
        state = neighbour.liveness.state
        if state is State.LATE:
            return neighbour.accepted > 0 or neighbour.passed >= self.round
        return state in (State.UP, State.RETURNING, State.FINISHED)

    def wait(self, seconds: float, now: float, arrivals: Arrivals) -> None:
        """Counts this time against the senders that are pending."""
        if now >= self._startup_ends:
            self._end_startup()
        self.paused_for += seconds * self.is_paused
        if self.grace_left is not None:
            self.grace_left = max(0.0, self.grace_left - seconds)
        for sender in self.awaited - arrivals.keys():
            self.neighbours[sender].liveness.wait(seconds, self.round)

    def _has_quorum(self, arrivals: Arrivals) -> bool:
        if self._options.quorum is None:
            return False
        arrived = sum(arrivals.get(node, False) for node in self.trusted)
        living = len(set(self.trusted) - self.in_state(State.DOWN) - self.in_state(State.FINISHED))
        return arrived >= max(1, self._options.quorum * living - 1e-9)

    def _reason_to_give_up(self, neighbour: Neighbour) -> str | None:
        passed = neighbour.accepted if self.takes_newer else neighbour.passed
        # A node that has adopted a neighbour's numbering may be past everybody's last round.
        is_over = passed >= self.round or self.round > self.last_round
        if self.grace_left == 0:
            is_over = True
            neighbour.liveness.on(Cause.DEADLINE)
        return neighbour.liveness.why_not_awaited or ("late" if is_over else None)
