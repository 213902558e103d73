"""The sending side of one edge: delivers messages in order, and watches the neighbour's health."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import grpc
import numpy as np
from google.protobuf.message import DecodeError

from peerward.net.liveness import Cause
from peerward.net.mailbox import Mailbox
from peerward.net.peer_pb2 import Greeting, Receipt
from peerward.net.refusal import Refused
from peerward.net.rpc import wire

# A neighbour counts as down once its port has refused connections for this long.
_UNREACHABLE_SECONDS = 2.0
_RETRY_SECONDS = 0.25
_REDIAL_SECONDS = 3.0
_GREET_SECONDS = 3.0
_GOODBYE_SECONDS = 1.0
_FAILURES = (grpc.RpcError, grpc.aio.BaseError, asyncio.InvalidStateError, DecodeError)


@dataclass(frozen=True, eq=False)
class EncodedMessage:
    """One encoded message, shared by every link."""

    header: bytes
    payload: np.ndarray | None


class Link:
    """`greeting` makes this node's; `learn` checks the neighbour's and acts on it.

    Greetings have a connection of their own. Behind a state on a slow link they would time out,
    and a neighbour that is taking that state would count as down.
    """

    def __init__(
        self,
        node: int,
        dial: Callable[[], grpc.aio.Channel],
        mailbox: Mailbox,
        greeting: Callable[[], Greeting],
        learn: Callable[[Greeting], None],
    ) -> None:
        self.node = node
        self.position = 0
        self.boot: int | None = None
        self.reachable = True
        self._left: int | None = None
        self._heard_at = 0.0
        self._failing_since: float | None = None
        self._dial, self._mailbox = dial, mailbox
        self._greeting, self._learn = greeting, learn
        self._for_greetings, self._for_states = dial(), dial()
        # At the slowest rate that is allowed, a chunk still arrives well within `patience`.
        options = mailbox.options
        self._chunk = int(
            min(wire.CHUNK, max(wire.MIN_CHUNK, options.min_rate * options.patience / 1.5))
        )
        # A neighbour in step needs at most the last two. One further behind skips ahead.
        self._queue: deque[EncodedMessage] = deque(maxlen=2)
        self._latest: EncodedMessage | None = None
        self._offering: asyncio.Task[bool] | None = None
        self._queued, self._suspect = asyncio.Event(), asyncio.Event()
        self._tasks = [asyncio.create_task(self._deliver()), asyncio.create_task(self._watch())]

    @property
    def settled(self) -> bool:
        return not self._queue or not self.reachable

    def send(self, message: EncodedMessage) -> None:
        if len(self._queue) == self._queue.maxlen:
            self._abandon_offer()
        self._queue.append(message)
        self._latest = message
        self._queued.set()

    def _abandon_offer(self) -> None:
        """The task is cancelled and not its call, as a write to a cancelled call may never end."""
        if self._offering:
            self._offering.cancel()

    def forget(self) -> None:
        """A new round has begun, so a neighbour that restarts will be sent that one."""
        self._latest = None

    def heard(self, greeting: Greeting) -> None:
        if greeting.leaving or greeting.boot == self._left:
            # An earlier greeting from the same process may still be on its way.
            self._left, self.reachable = greeting.boot, False
            self._mailbox.lost(self.node)
            return
        restarted = self.boot not in (None, greeting.boot)
        if restarted and self._latest and not self._queue:
            # A neighbour that restarted has lost the message that it received for this round.
            self.send(self._latest)
        self.boot, self.reachable = greeting.boot, True
        self._heard_at, self._failing_since = time.monotonic(), None
        self.position = greeting.round if greeting.round <= self._mailbox.rounds else 0
        self._mailbox.heard(self.node, greeting.starting_hops or greeting.starting, greeting.round)

    async def close(self) -> None:
        """A last greeting tells the neighbour that this node is leaving."""
        for task in self._tasks:
            task.cancel()
        if self.reachable:
            with suppress(*_FAILURES):
                await self._greet(_GOODBYE_SECONDS)
        await asyncio.gather(self._for_greetings.close(), self._for_states.close())

    async def _greet(self, timeout: float) -> bytes:
        call = self._for_greetings.unary_unary(f"/{wire.SERVICE}/Greet")
        return await call(self._greeting().SerializeToString(), timeout=timeout)

    async def _redial(self) -> None:
        """After a partition, TCP may take minutes to retry on the old connections. gRPC takes as
        long to give up an attempt to connect, or to look up a name again."""
        self._abandon_offer()
        old = self._for_greetings, self._for_states
        self._for_greetings, self._for_states = self._dial(), self._dial()
        await asyncio.gather(*(channel.close() for channel in old))

    async def _deliver(self) -> None:
        while await self._queued.wait():
            self._queued.clear()
            while self._queue:
                message = self._queue[0]
                call = self._for_states.stream_stream(f"/{wire.SERVICE}/Push")()
                self._offering = asyncio.create_task(self._offer(call, message))
                (done,) = await asyncio.gather(self._offering, return_exceptions=True)
                self._offering = None
                call.cancel()
                if done is not True:
                    self._suspect.set()
                    await asyncio.sleep(_RETRY_SECONDS)
                elif self._queue[0] is message:
                    self._queue.popleft()
                del message, done

    async def _offer(self, call: grpc.aio.StreamStreamCall, message: EncodedMessage) -> bool:
        """Whether the neighbour is finished with this message, having taken it or not."""
        await call.write(message.header)
        receipt = await _receipt(call)
        if message.payload is not None and not receipt.refusal:
            with suppress(*_FAILURES):  # If the neighbour cut in, its receipt says why.
                for at in range(0, len(message.payload), self._chunk):
                    await call.write(message.payload[at : at + self._chunk].tobytes())
                await call.done_writing()
            receipt = await _receipt(call)
        return receipt.refusal not in wire.RETRYABLE

    async def _watch(self) -> None:
        """Greets whenever it matters whether the neighbour is alive. Slow is not dead: a node
        answers while it trains."""
        options, answered, worked = self._mailbox.options, False, time.monotonic()
        while True:
            began = time.monotonic()
            self._suspect.clear()
            # Until it has answered, a new connection must carry a call, or the neighbour would
            # report it as a failed handshake.
            idle = answered and not self._queue and self.node not in self._mailbox.awaited()
            # Once it is unreachable, short attempts notice sooner that it is back.
            timeout = options.patience if self.reachable else options.patience / 3
            if answered := idle or await self._greeted(timeout):
                worked = time.monotonic()
                await asyncio.sleep(_RETRY_SECONDS)
                pause = min(_GREET_SECONDS, max(0.0, options.heartbeat - _RETRY_SECONDS))
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._suspect.wait(), pause)
                continue
            self._failing_since = self._failing_since or max(began, self._heard_at)
            now = time.monotonic()
            if now - self._failing_since >= min(_UNREACHABLE_SECONDS, options.patience):
                self.reachable = False
                self._mailbox.lost(self.node, Cause.UNREACHABLE)
            if now - worked >= min(_REDIAL_SECONDS, options.patience / 3):
                await self._redial()
                worked = now
            await asyncio.sleep(_RETRY_SECONDS)

    async def _greeted(self, timeout: float) -> bool:
        try:
            reply = await self._greet(timeout)
            greeting = Greeting.FromString(reply)
            if greeting.sender != self.node:
                raise Refused("identity", f"its address is answered by node {greeting.sender}")
            self._learn(greeting)
            return True
        except Refused as refusal:
            self._mailbox.refuse(self.node, refusal)
        except grpc.aio.AioRpcError as error:
            detail = error.details() or ""
            if error.code() == grpc.StatusCode.PERMISSION_DENIED:
                self._mailbox.refuse(self.node, Refused("unwelcome", f"it answered {detail!r}"))
                if detail.startswith("stranger"):
                    # It is up and does not list this node, so waiting for it to start is no use.
                    self._mailbox.lost(self.node)
            elif any(
                word in detail.lower() for word in ("ssl", "tls", "certificate", "verification")
            ):
                self._mailbox.refuse(self.node, Refused("tls", repr(detail)))
        except _FAILURES:
            self._mailbox.refuse(self.node, Refused("malformed", "its reply is not a Greeting"))
        return False


async def _receipt(call: grpc.aio.StreamStreamCall) -> Receipt:
    frame = await call.read()
    return Receipt(refusal="truncated") if frame is grpc.aio.EOF else Receipt.FromString(frame)
