"""What a node has yet to deliver to one neighbour, and its delivery, in order."""

import asyncio
from collections import deque
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from itertools import islice

import grpc

from peerward.net.mailbox import Mailbox
from peerward.net.peer_pb2 import Receipt
from peerward.net.rpc import wire
from peerward.net.rpc.outgoing import Frames, Outgoing
from peerward.net.rpc.routes import Dialled, Inbound, Stream

# A neighbour is sent a whole copy at most twice in a row, and then once in this many rounds. Or it
# could make a compact link cost as much as an exact one.
_COPIES_AT_ONCE, _ROUNDS_A_COPY = 2, 4


class Outbox:
    """`on_failure` is called when an offer has failed."""

    def __init__(
        self, route: Dialled | Inbound, mailbox: Mailbox, on_failure: Callable[[], None]
    ) -> None:
        self.written = 0
        self._route, self._mailbox, self._on_failure = route, mailbox, on_failure
        # At the slowest rate that is allowed, a chunk still arrives well within `patience`.
        options = mailbox.options
        self._chunk = int(
            min(wire.CHUNK, max(wire.MIN_CHUNK, options.min_rate * options.patience / 1.5))
        )
        # A neighbour in step needs at most the last two. One further behind skips ahead.
        self._queue: deque[Outgoing] = deque(maxlen=2)
        self._latest: Outgoing | None = None
        self._features: Collection[str] = ()
        self._offering: asyncio.Task[str] | None = None
        # These are the message that the neighbour is taking, and the bytes that it has taken.
        self._taking: Outgoing | None = None
        self._taken = 0
        self._lacks_copy = False
        self._copies_left, self._counted_in = float(_COPIES_AT_ONCE), mailbox.round
        self._queued, self._met = asyncio.Event(), asyncio.Event()

    @property
    def is_empty(self) -> bool:
        return not self._queue

    @property
    def unwritten(self) -> int:
        return sum(self._frames(message).size for message in self._queue) - self._taken

    def met(self, features: Collection[str], restarted: bool) -> None:
        self._features = features
        self._met.set()
        if restarted and self._latest and not self._queue:
            # A neighbour that restarted has lost the message that it received for this round.
            self.send(self._latest)

    def send(self, message: Outgoing) -> None:
        if len(self._queue) == self._queue.maxlen:
            # A neighbour that goes on by a quorum still uses a state that comes late.
            if self._taking and wire.QUORUM in self._features:
                self._queue.pop()
            else:
                self.abandon_offer()
        self._queue.append(message)
        self._latest = message
        self._queued.set()

    def abandon_offer(self) -> None:
        """The task is cancelled and not its call, as a write to a cancelled call may never end."""
        if self._offering:
            self._offering.cancel()

    def clear(self) -> None:
        """The neighbour has finished, and needs nothing more."""
        self._queue.clear()
        self.abandon_offer()

    def forget(self) -> None:
        """A new round has begun, so a neighbour that restarts will be sent that one."""
        self._latest = None

    async def deliver(self) -> None:
        while await self._queued.wait():
            self._queued.clear()
            while self._queue:
                if self._queue[0].change:
                    await self._met.wait()  # Its greeting says whether it takes a change.
                if not self._queue:
                    break
                message = self._queue[0]
                self._offering = asyncio.create_task(
                    self._route.exchange(partial(self._offer, message))
                )
                (refusal,) = await asyncio.gather(self._offering, return_exceptions=True)
                self._offering, self._taking, self._taken = None, None, 0
                if refusal == "copy" and not self._lacks_copy:
                    self._lacks_copy = True
                elif not isinstance(refusal, str) or refusal in wire.RETRYABLE:
                    self._on_failure()
                    await asyncio.sleep(wire.RETRY_SECONDS)
                elif self._queue and self._queue[0] is message:
                    self._queue.popleft()
                    self._lacks_copy = False
                del message, refusal

    def _frames(self, message: Outgoing) -> Frames:
        if message.change is None or wire.COMPACT not in self._features:
            return message.plain
        frames = (
            message.copy
            if self._lacks_copy and message in islice(self._queue, 1)
            else message.compact
        )
        may_go = message is self._taking or self._copy_credit() >= 1
        return frames if may_go or not frames.is_copy else message.empty

    def _copy_credit(self) -> float:
        rounds = max(0, self._mailbox.round - self._counted_in)
        return min(_COPIES_AT_ONCE, self._copies_left + rounds / _ROUNDS_A_COPY)

    async def _offer(self, message: Outgoing, stream: Stream) -> str:
        """The neighbour's refusal, which is empty if it took the message."""
        frames = self._frames(message)
        await stream.write(frames.header)
        if refusal := await _refusal(stream):
            return refusal
        self._count(frames.size - (0 if frames.payload is None else len(frames.payload)))
        if frames.payload is None:
            return ""
        self._taking = message
        if frames.is_copy:
            self._copies_left, self._counted_in = self._copy_credit() - 1, self._mailbox.round
        with suppress(*wire.FAILURES):  # If the neighbour cut in, its receipt says why.
            for at in range(0, len(frames.payload), self._chunk):
                chunk = frames.payload[at : at + self._chunk].tobytes()
                await stream.write(chunk)
                self._count(len(chunk))
            await stream.done_writing()
        return await _refusal(stream)

    def _count(self, size: int) -> None:
        self.written += size
        self._taken += size


async def _refusal(stream: Stream) -> str:
    frame = await stream.read()
    return "truncated" if frame is grpc.aio.EOF else Receipt.FromString(frame).refusal
