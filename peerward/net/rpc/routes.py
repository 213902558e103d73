"""The two ways to a neighbour: dialling it, or waiting for it to dial."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, Protocol, TypeVar

import grpc

from peerward.net.rpc import wire
from peerward.net.rpc.proof import Challenge

T = TypeVar("T")


class Stream(Protocol):
    async def read(self) -> Any: ...
    async def write(self, frame: bytes) -> None: ...
    async def done_writing(self) -> None: ...


class Dialled:
    """`dial(limit)` opens a channel that takes frames of up to that size.

    Pushes and pulls each have a connection of their own. Behind a state on a slow link greetings
    would time out, and a neighbour that is taking that state would count as down.
    """

    def __init__(
        self, dial: Callable[[int], grpc.aio.Channel], challenge: Callable[[], Challenge | None]
    ) -> None:
        self._dial, self._challenge = dial, challenge
        self._channels: dict[str, grpc.aio.Channel] = {}

    def _channel(self, method: str) -> grpc.aio.Channel:
        if method not in self._channels:
            large = method in ("Pull", "SwapRosters", "SwapStatuses")
            self._channels[method] = self._dial(wire.MAX_FRAME if large else wire.MAX_GREETING)
        return self._channels[method]

    async def greet(self, greeting: bytes, timeout: float, is_last: bool = False) -> bytes:
        """A last greeting gets no second try, so it waits for a channel that is still
        connecting."""
        return await self.ask("Greet", greeting, timeout, wait_for_ready=is_last)

    async def ask(
        self, method: str, request: bytes, timeout: float, wait_for_ready: bool = False
    ) -> bytes:
        challenge = self._challenge()
        stub = self._channel(method).unary_unary(f"/{wire.SERVICE}/{method}")
        metadata = challenge and challenge.metadata
        call = stub(request, timeout=timeout, metadata=metadata, wait_for_ready=wait_for_ready)
        reply = await call
        if challenge:
            await challenge.check(call)
        return reply

    async def exchange(self, work: Callable[[Stream], Awaitable[T]], method: str = "Push") -> T:
        challenge = self._challenge()
        stub = self._channel(method).stream_stream(f"/{wire.SERVICE}/{method}")
        call = stub(metadata=challenge and challenge.metadata)
        try:
            if challenge:
                await challenge.check(call)
            return await work(call)
        finally:
            call.cancel()

    async def disconnect(self) -> None:
        """The next call opens a new connection."""
        old, self._channels = self._channels, {}
        await asyncio.gather(*(channel.close() for channel in old.values()))


class Inbound:
    """A neighbour that only dials out. It greets all the time, and keeps a Pull call waiting."""

    def __init__(self) -> None:
        self._greeting = b""
        self._greeted, self._pulling = asyncio.Event(), asyncio.Event()
        self._context: Any = None
        self._ended = asyncio.Event()

    def heard(self, greeting: bytes) -> None:
        self._greeting = greeting
        self._greeted.set()

    async def greet(self, _: bytes, timeout: float, is_last: bool = False) -> bytes:
        """The neighbour's next greeting, whose reply is this node's."""
        self._greeted.clear()
        await asyncio.wait_for(self._greeted.wait(), timeout)
        return self._greeting

    async def serve(self, context: Any) -> bool:
        """Holds a Pull call until a newer one takes its place, or it has been used. Says which."""
        self._ended.set()
        self._context, self._ended = context, (ended := asyncio.Event())
        self._pulling.set()
        try:
            await ended.wait()
            return self._ended is ended
        finally:
            ended.set()

    async def exchange(self, work: Callable[[Stream], Awaitable[T]]) -> T:
        while self._context is None or self._ended.is_set():
            self._pulling.clear()
            await self._pulling.wait()
        ended = self._ended
        # A write to a call that has ended may never return, so the work is cancelled with it.
        working = asyncio.ensure_future(work(_Reversed(self._context)))
        ending = asyncio.create_task(ended.wait())
        try:
            await asyncio.wait([working, ending], return_when=asyncio.FIRST_COMPLETED)
            if not working.done():
                raise ConnectionError
            return working.result()
        finally:
            working.cancel()
            ended.set()

    async def disconnect(self) -> None:
        self._ended.set()


class _Reversed:
    """A server cannot close its side of a call and still read, so an empty frame ends a state."""

    def __init__(self, context: Any) -> None:
        self.read, self.write = context.read, context.write

    async def done_writing(self) -> None:
        await self.write(b"")
