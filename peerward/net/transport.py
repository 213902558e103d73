"""What every transport does, and the one that stays within a process."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import cache

from peerward.net.codec import Codec
from peerward.net.mailbox import Mailbox
from peerward.net.messages import Collected, Message
from peerward.study.board import Board


class Transport(ABC):
    """A round is `open`, `publish`, `collect`. Only `collect` and `close` wait."""

    def __init__(self, neighbours: Collection[int], codec: Codec, mailbox: Mailbox) -> None:
        self.neighbours = tuple(neighbours)
        self.codec = codec
        self.mailbox = mailbox
        # These are the bytes of states that have gone out, and nodes' data sizes.
        self._bytes_sent = 0
        self.weights: Mapping[int, float] = {}

    def open(self, number: int) -> None:
        self.mailbox.open(number)

    @abstractmethod
    def publish(self, message: Message) -> None: ...

    def collect(
        self, senders: Collection[int], tick: Callable[[frozenset[int]], None] | None = None
    ) -> Collected:
        return self.mailbox.collect(senders, tick)

    def frontier(self) -> int:
        """The round that most reachable neighbours have come to, where the transport can tell."""
        return 0

    def all_vouch(self, number: int) -> bool:
        """Whether several neighbours are reachable, and all say that they are near this round."""
        return False

    def others_go_on(self) -> bool:
        """Whether a neighbour has said that it does not wait for slow nodes."""
        return False

    def exclusion(self) -> str | None:
        """What the neighbours say, if they all say that this node is no member any more."""
        return None

    def share(self, board: Board) -> None:  # noqa: B027
        """From now on it swaps this board's statuses with the neighbours, where it can."""

    def finish(self) -> None:  # noqa: B027
        """Tells the neighbours that this node has done all its rounds, once they have them."""

    def bytes_sent(self) -> int:
        """So far, with what is on its way to a neighbour that answers."""
        return self._bytes_sent

    @abstractmethod
    def close(self, flush: bool = True) -> None:
        """With `flush`, first gives what was published a bounded time to arrive."""


class MemoryTransport(Transport):
    """Hands one decoded copy of each state to all neighbours' mailboxes."""

    def __init__(
        self, node: int, neighbours: Collection[int], codec: Codec, mailboxes: dict[int, Mailbox]
    ) -> None:
        super().__init__(neighbours, codec, mailboxes[node])
        self._node = node
        self._mailboxes = mailboxes

    def publish(self, message: Message) -> None:
        @cache
        def decode() -> Message:
            if message.change:
                # Nothing is lost here, so every neighbour's copy is the sender's own.
                state = self.codec.checked(message.change.copy)
                return replace(message, state=state, change=None, is_copy=True)
            decoded = message.state and self.codec.decode(self.codec.encode(message.state))
            return replace(message, state=decoded)

        size = self.codec.size if message.state else 0
        if change := message.change:
            size = len(change.whole if change.payload is None else change.payload)
        for node in self.neighbours:
            self._bytes_sent += size
            self._mailboxes[node].count_received(size)
            self._mailboxes[node].accept(message.sender, message.round, decode)

    def close(self, flush: bool = True) -> None:
        for node in self.neighbours:
            self._mailboxes[node].lost(self._node)
