"""Which round a node is in and what its messages are numbered, with no I/O.

A message's number is the sum of three parts, which change like this:

| Step            | round                      | offset          | closing                     |
|-----------------|----------------------------|-----------------|-----------------------------|
| `begin_round`   | 1 more                     | the same        | 0                           |
| `begin_closing` | the same                   | the same        | 1 more, or up to the others |
| `skip_rounds`   | up to the others, or last  | what is lacking | the same                    |
| `renumber`      | the same                   | what is lacking | the same                    |

So a node that is behind has two ways to come level with its neighbours. It skips rounds, and ends
when they do. Or it only renumbers its messages, and keeps every round of its training, which is
right where too few neighbours say so to be believed.
"""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Position:
    round: int = 0
    offset: int = 0
    closing: int = 0

    @property
    def message(self) -> int:
        return self.round + self.offset + self.closing

    @property
    def step(self) -> int:
        """The round as a rule and an attack number it, with closing rounds after the last."""
        return self.round + self.closing


@dataclass
class RoundCounter:
    """`rounds_done` counts the rounds that the node ran, which leaves out those that it skipped."""

    last_round: int
    finished: Position = Position()
    current: Position = Position()
    rounds_done: int = 0

    @property
    def next_message(self) -> int:
        """The number of the message that follows the last finished round."""
        return self.finished.message + 1

    @property
    def is_closing(self) -> bool:
        return self.current.closing > 0

    def begin_round(self) -> None:
        self.finished = replace(self.finished, closing=0)
        self.current = replace(self.finished, round=self.finished.round + 1)

    def begin_closing(self, frontier: int) -> None:
        """`frontier` is the message number that most neighbours have come to."""
        closing = self.finished.closing + 1
        if frontier > self.next_message + 1:
            closing += frontier - self.next_message
        self.current = replace(self.finished, closing=closing)

    def skip_rounds(self, message: int) -> None:
        number = min(message - self.current.offset, self.last_round)
        self.current = replace(self.current, round=number)
        self.renumber(message)

    def renumber(self, message: int) -> None:
        self.current = replace(self.current, offset=message - self.current.step)

    def after_finishing(self) -> "RoundCounter":
        """The counter as it is once the current round is in a checkpoint."""
        rounds_done = self.rounds_done + (not self.is_closing)
        return replace(self, finished=self.current, rounds_done=rounds_done)
