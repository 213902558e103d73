"""Tells this run from the one before it and the one after it, with no I/O.

Sites of one run give it the same name, which may be empty. Two runs in a row may share a name too,
so each site also has an *incarnation*: a number that lasts as long as its run folder. A site that
has finished and comes back as another incarnation has begun the next run. One that comes back so
without having finished has lost its folder, and is still in this run.
"""

from collections.abc import Callable, Mapping

from peerward.core.errors import brief
from peerward.core.refusal import Refused

# For a node and a neighbour's incarnation, the incarnation under which that node finished beside
# it. This covers a neighbour that missed the goodbye, where one process does several runs.
_finished_beside: dict[tuple[int, int], int] = {}


class RunIdentity:
    """`finished` has the incarnation of each neighbour that has finished this run."""

    def __init__(
        self, node: int, name: str = "", incarnation: int = 1, finished: Mapping[int, int] = {}
    ) -> None:
        self.node = node
        self.name = name
        self.incarnation = incarnation
        # These are replaced and never edited, as other threads read them.
        self.finished = dict(finished)
        self._neighbours: dict[int, int] = {}
        # This gives the incarnations in other sites' statuses, which outlast a restart.
        self.from_statuses: Callable[[], dict[int, int]] = dict

    def check(self, sender: int, name: str, incarnation: int, finished_as: int = 0) -> None:
        """Raises unless the sender is in this run. `finished_as` is the incarnation under which,
        by the sender's word, this node has finished."""
        if name != self.name:
            runs = f"node {sender} is in {_spoken(name)}, and node {self.node} in"
            raise Refused("run", f"{runs} {_spoken(self.name)}")
        if self.finished.get(sender, incarnation) != incarnation:
            raise Refused("run", f"node {sender} has finished this run, and has begun another")
        earlier = finished_as or _finished_beside.get((self.node, incarnation), self.incarnation)
        if earlier != self.incarnation:
            raise Refused("run", f"node {sender} is still in a run that node {self.node} finished")

    def heard(self, sender: int, incarnation: int, has_finished: bool) -> None:
        self._neighbours = self._neighbours | {sender: incarnation}
        others = {node: each for node, each in self.finished.items() if node != sender}
        self.finished = others | {sender: incarnation} if has_finished else others

    def finish(self) -> None:
        for incarnation in (self.from_statuses() | self._neighbours).values():
            _finished_beside[self.node, incarnation] = self.incarnation


def _spoken(name: str) -> str:
    return f"the run {brief(name)}" if name else "a run without a name"
