"""Whether a neighbour is still worth waiting for, as a state machine with no I/O and no clock.

A node waits for a neighbour's message only while that neighbour is STARTING, UP or RETURNING.

- STARTING exists because sites are started by hand, minutes apart. No clock runs in it.
- UP is the usual state. Silence and the deadline are timed in it.
- LATE means that the neighbour is alive and has missed a deadline. Waiting again would cost every
  later round the same time, so the node does not wait until the neighbour has sent something.
- RETURNING is a late neighbour's second chance. It is timed like UP, but gets no grace.
- DOWN means that the neighbour does not answer, or has left in the middle of the run.
- FINISHED means that it has done all its rounds. Its silence is then no failure.

A neighbour that is UP may be held up by a slow node of its own. While it is still in the round
before, up to one more deadline is not counted against it. Without that grace, the delay from one
slow node would make each node drop the next, all across the graph.

protocol/SPEC.md has the same table of transitions.
"""

from dataclasses import dataclass
from enum import Enum

from peerward.net.messages import NetworkOptions

State = Enum("State", "STARTING UP LATE RETURNING DOWN FINISHED")
Cause = Enum("Cause", "GREETING MESSAGE IN_TIME DEADLINE UNREACHABLE GOODBYE FINISH STARTUP_OVER")

_LOST = {Cause.UNREACHABLE: State.DOWN, Cause.GOODBYE: State.DOWN, Cause.FINISH: State.FINISHED}
# A cause that a state does not list leaves it as it is.
TRANSITIONS: dict[State, dict[Cause, State]] = {
    State.STARTING: {
        Cause.GREETING: State.UP,
        Cause.STARTUP_OVER: State.UP,
        Cause.GOODBYE: State.DOWN,
        Cause.FINISH: State.FINISHED,
    },
    State.UP: {Cause.DEADLINE: State.LATE, **_LOST},
    State.LATE: {Cause.MESSAGE: State.RETURNING, **_LOST},
    State.RETURNING: {Cause.IN_TIME: State.UP, Cause.DEADLINE: State.LATE, **_LOST},
    State.DOWN: {Cause.GREETING: State.UP, Cause.FINISH: State.FINISHED},
    State.FINISHED: {Cause.GREETING: State.UP},
}
# A node that has not come up holds a node n edges away in round n. Word of it travels this far.
MAX_HOPS = 8


@dataclass
class Liveness:
    """One neighbour. Times are the seconds for which this node has waited."""

    options: NetworkOptions
    state: State = State.UP
    # This is the round that it last said it was in, or 0 if it has never said.
    position: int = 0
    # It says that a node this many edges from it has not come up. Once this is 0, it stays 0.
    hops: int = 0
    silence: float = 0.0
    waited: float = 0.0
    grace: float = 0.0

    def on(self, cause: Cause) -> None:
        self.state = TRANSITIONS[self.state].get(cause, self.state)

    def begin_startup(self) -> None:
        self.state = State.STARTING

    def greeted(self, position: int, hops: int) -> None:
        """A claim to be starting counts only if it was made from the first greeting on, so that a
        neighbour cannot make it in the middle of a run."""
        if self.state is State.STARTING or self.hops:
            self.hops = hops if hops <= MAX_HOPS else 0
        self.on(Cause.GREETING)
        self.silence, self.position = 0.0, position or self.position

    def delivered(self, number: int) -> None:
        self.on(Cause.IN_TIME)
        self.silence = 0.0
        self.position = self.position and max(self.position, number)

    def begin_round(self) -> None:
        self.waited = self.grace = 0.0

    def end_startup(self) -> None:
        self.on(Cause.STARTUP_OVER)
        self.hops = 0

    def is_excused(self, number: int) -> bool:
        """Whether its delay in this round is put down to a node that has not come up yet."""
        return self.state is State.UP and 0 < self.position < number <= self.hops + 1

    def wait(self, seconds: float, number: int) -> None:
        """The node has waited this much longer for the neighbour's message of round `number`."""
        if self.state in (State.STARTING, State.DOWN, State.FINISHED):
            return
        self.silence += seconds
        deadline = self.options.deadline
        if self.silence > self.options.patience:
            self.on(Cause.UNREACHABLE)
        if deadline is None or self.is_excused(number):
            return
        held_up = self.state is State.UP and 0 < self.position == number - 1
        if held_up and self.grace < deadline and self.silence < deadline / 2:
            self.grace += seconds
        else:
            self.waited += seconds
        if self.waited > deadline:
            self.on(Cause.DEADLINE)

    @property
    def why_not_awaited(self) -> str | None:
        return {State.LATE: "late", State.DOWN: "down", State.FINISHED: "finished"}.get(self.state)
