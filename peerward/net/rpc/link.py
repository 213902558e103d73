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

from peerward.net.mailbox import Mailbox
from peerward.net.peer_pb2 import Greeting, Receipt
from peerward.net.refusal import Refused
from peerward.net.rpc import wire

# A neighbour counts as down once its port has refused connections for this long.
_UNREACHABLE_SECONDS = 2.0
_RETRY_SECONDS = 0.25
_GREET_SECONDS = 3.0
_GOODBYE_SECONDS = 1.0
_FAILURES = (grpc.RpcError, grpc.aio.BaseError, asyncio.InvalidStateError, DecodeError)


@dataclass(frozen=True, eq=False)
class EncodedMessage:
    """One encoded message, shared by every link."""

    header: bytes
    payload: np.ndarray | None


class Link:
    """`greeting` makes this node's; `learn` checks the neighbour's and acts on it."""

    def __init__(
        self,
        node: int,
        channel: grpc.aio.Channel,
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
        self._channel, self._mailbox = channel, mailbox
        self._greeting, self._learn = greeting, learn
        self._greet = channel.unary_unary(f"/{wire.SERVICE}/Greet")
        self._push = channel.stream_stream(f"/{wire.SERVICE}/Push")
        # A neighbour in step needs at most the last two. One further behind skips ahead.
        self._queue: deque[EncodedMessage] = deque(maxlen=2)
        self._latest: EncodedMessage | None = None
        self._call: grpc.aio.StreamStreamCall | None = None
        self._queued, self._suspect = asyncio.Event(), asyncio.Event()
        self._tasks = [asyncio.create_task(self._deliver()), asyncio.create_task(self._watch())]

    @property
    def settled(self) -> bool:
        return not self._queue or not self.reachable

    def send(self, message: EncodedMessage) -> None:
        if len(self._queue) == self._queue.maxlen and self._call:
            self._call.cancel()
        self._queue.append(message)
        self._latest = message
        self._queued.set()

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
        self._mailbox.heard(self.node, greeting.starting, self.position)

    async def close(self) -> None:
        """A last greeting tells the neighbour that this node is leaving."""
        for task in self._tasks:
            task.cancel()
        if self.reachable:
            with suppress(*_FAILURES):
                await self._greet(self._greeting().SerializeToString(), timeout=_GOODBYE_SECONDS)
        await self._channel.close()

    async def _deliver(self) -> None:
        while await self._queued.wait():
            self._queued.clear()
            while self._queue:
                message = self._queue[0]
                self._call = self._push()
                # The offer has a task of its own, as cancelling a call cancels whoever awaits it.
                (done,) = await asyncio.gather(
                    self._offer(self._call, message), return_exceptions=True
                )
                self._call.cancel()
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
                for at in range(0, len(message.payload), wire.CHUNK):
                    await call.write(message.payload[at : at + wire.CHUNK].tobytes())
                await call.done_writing()
            receipt = await _receipt(call)
        return receipt.refusal not in wire.RETRYABLE

    async def _watch(self) -> None:
        """Greets whenever it matters whether the neighbour is alive. Slow is not dead: a node
        answers while it trains."""
        patience = self._mailbox.options.patience
        while True:
            began = time.monotonic()
            self._suspect.clear()
            idle = self.boot is not None and self._failing_since is None and not self._queue
            if (idle and self.node not in self._mailbox.awaited()) or await self._greeted(patience):
                await asyncio.sleep(_RETRY_SECONDS)
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._suspect.wait(), min(_GREET_SECONDS, patience / 4))
                continue
            self._failing_since = self._failing_since or max(began, self._heard_at)
            if time.monotonic() - self._failing_since >= min(_UNREACHABLE_SECONDS, patience):
                self.reachable = False
                self._mailbox.lost(self.node, was_up=self.boot is not None)
            await asyncio.sleep(_RETRY_SECONDS)

    async def _greeted(self, timeout: float) -> bool:
        try:
            reply = await self._greet(self._greeting().SerializeToString(), timeout=timeout)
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
