"""Drives one node through its rounds, over any transport."""

import time
from collections.abc import Callable, Collection, Iterator

from peerward.core.events import Event
from peerward.lab.node import Node
from peerward.net.messages import Collected
from peerward.net.transport import Transport
from peerward.runs.store import Store

# However fast a peer misbehaves, its refusals reach the log as one count this often.
_REFUSALS_EVERY = 1.0


class Runner:
    def __init__(
        self,
        node: Node,
        transport: Transport,
        store: Store,
        observer: Callable[[list[Event]], None] | None = None,
    ) -> None:
        self.node = node
        self.transport = transport
        self.store = store
        self._observer = observer
        self._logged = self._reported = time.monotonic()

    def run(self) -> None:
        node, rounds = self.node, self.node.schedule.recipe.rounds
        self.resend()
        while node.rounds_done < rounds:
            number, frontier = node.rounds_done + 1, min(self.transport.frontier(), rounds)
            behind = frontier >= number + 2  # Neighbours in step are at most one round apart.
            if behind:
                node.note("catch-up", to=frontier)
            for _ in self.steps(frontier if behind else number, behind):
                pass
        self.store.end(node)

    def resend(self) -> None:
        """After a restart, a neighbour may be one round behind and still need the last message."""
        if self.node.sent:
            self.transport.publish(self.node.sent)

    def steps(self, number: int, catching_up: bool = False) -> Iterator[None]:
        """One round. It pauses before each wait, where a simulator turns to the other nodes."""
        node, transport = self.node, self.transport
        transport.open(number)
        node.train(number, catching_up)
        if not node.watched():
            self._publish(Collected())
        yield
        if node.watched():
            self._publish(self._collect(node.watched()))
        yield
        node.mix(self._collect(node.neighbours))
        node.finish(transport.codec.size)
        self._note_refusals()
        self._tell()
        self.store.commit(node)

    def _publish(self, heard: Collected) -> None:
        message = self.node.message(heard)
        with self.node.timing("send"):
            self.transport.publish(message)

    def _collect(self, senders: Collection[int]) -> Collected:
        self._reported = time.monotonic()
        with self.node.timing("wait"):
            return self.transport.collect(senders, self._while_waiting)

    def _while_waiting(self, awaited: frozenset[int]) -> None:
        now = time.monotonic()
        if now - self._reported > self.transport.mailbox.options.patience:
            self._reported = now
            self.node.note("waiting", senders=sorted(awaited))
        if now - self._logged > _REFUSALS_EVERY:
            self._note_refusals()
            self._tell()
            self.store.flush(self.node)

    def _note_refusals(self) -> None:
        self._logged = time.monotonic()
        for refused in self.transport.mailbox.refusals():
            self.node.note("dropped", **vars(refused))

    def _tell(self) -> None:
        if self._observer:
            self._observer(self.node.events)
