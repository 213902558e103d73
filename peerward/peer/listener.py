"""Waits for the neighbours' messages, and logs meanwhile what the transport has to report."""

import time
from collections.abc import Collection

from peerward.core.errors import RunError
from peerward.core.events import Waiting
from peerward.net.messages import Collected
from peerward.net.transport import Transport
from peerward.runs.store import Store

# However fast a neighbour misbehaves, its refusals reach the log as one count this often.
_REFUSALS_EVERY = 1.0
_PAUSE_TOLD_AFTER = 5.0


class Listener:
    """`causes` gets the last reason for which each neighbour's message was dropped."""

    def __init__(self, transport: Transport, store: Store, causes: dict[int | None, str]) -> None:
        self._transport = transport
        self._store = store
        self._causes = causes
        self._logged = self._reported = time.monotonic()
        self._sent = self._received = 0

    def collect(self, senders: Collection[int]) -> Collected:
        self._reported = time.monotonic()
        with self._store.timing("wait"):
            return self._transport.collect(senders, self._while_waiting)

    def _while_waiting(self, awaited: frozenset[int]) -> None:
        now = time.monotonic()
        mailbox = self._transport.mailbox
        attendance = mailbox.policy.attendance if mailbox.policy.is_paused else None
        # A pause is told soon, and then ever more seldom, as it may last an hour.
        interval = max(_PAUSE_TOLD_AFTER, mailbox.policy.paused_for / 2)
        if now - self._reported > (interval if attendance else mailbox.options.patience):
            self._reported = now
            self._store.note(Waiting(sorted(awaited), attendance))
        if attendance and (answer := self._transport.exclusion()):
            raise RunError(
                f"Node {mailbox.run.node} is shut out by all its neighbours, which answer "
                f"{answer!r}. Finished rounds are safe."
            )
        if now - self._logged > _REFUSALS_EVERY:
            self.note_refusals()
            self._store.flush()

    def note_refusals(self) -> None:
        self._logged = time.monotonic()
        for dropped in self._transport.mailbox.refusals():
            self._store.note(dropped)
            if dropped.sender in self._transport.neighbours:
                self._causes[dropped.sender] = dropped.detail
        for event in self._transport.mailbox.notes():
            self._store.note(event)

    def take_bytes(self) -> tuple[int, int]:
        """The bytes sent and received since the last call."""
        # The count of those sent falls when a neighbour that was being sent a state is lost.
        sent = max(0, self._transport.bytes_sent() - self._sent)
        received = self._transport.mailbox.bytes_received - self._received
        self._sent += sent
        self._received += received
        return sent, received
