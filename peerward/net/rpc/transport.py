"""A server and one link a neighbour, on an event loop in a thread of its own."""

import asyncio
import secrets
import threading
import time
from collections.abc import Coroutine, Mapping
from typing import Any, TypeVar

import grpc
import xxhash

from peerward.net.certificates import Credentials
from peerward.net.codec import Codec
from peerward.net.mailbox import Mailbox
from peerward.net.messages import Message
from peerward.net.peer_pb2 import Greeting, Header
from peerward.net.rpc import wire
from peerward.net.rpc.link import EncodedMessage, Link
from peerward.net.rpc.server import Server
from peerward.net.transport import Transport

T = TypeVar("T")
_loop_lock = threading.Lock()
_loops: list[asyncio.AbstractEventLoop] = []


def _shared_loop() -> asyncio.AbstractEventLoop:
    """grpc.aio has one poller a process, and it serves one loop well."""
    with _loop_lock:
        if not _loops:
            _loops.append(asyncio.new_event_loop())
            threading.Thread(target=_loops[0].run_forever, name="grpc", daemon=True).start()
        return _loops[0]


class GrpcTransport(Transport):
    """Call `listen`, then `connect`. `settings` are what neighbours must agree on."""

    def __init__(
        self,
        node: int,
        neighbours: tuple[int, ...],
        codec: Codec,
        mailbox: Mailbox,
        settings: Mapping[str, str],
        credentials: Credentials | None = None,
    ) -> None:
        super().__init__(neighbours, codec, mailbox)
        self._node, self._settings, self._credentials = node, settings, credentials
        self._boot = secrets.randbits(64)
        self._fresh = mailbox.round <= 1
        self._links: dict[int, Link] = {}
        self._loop = _shared_loop()
        self._server = Server(node, neighbours, settings, codec, mailbox, self._answer, credentials)

    def _wait(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    def listen(self, address: str) -> int:
        """Returns the port, which the system picks if the address gives 0."""
        return self._wait(self._server.start(address))

    def connect(self, addresses: Mapping[int, str], settle: float = 0.0) -> None:
        """Waits up to `settle` seconds to learn how far the neighbours have come."""

        async def link() -> None:
            for node in self.neighbours:
                channel = wire.open_channel(grpc.aio, addresses[node], node, self._credentials)
                self._links[node] = Link(node, channel, self.mailbox, self._greeting, self._learn)

        self._wait(link())
        ends = time.monotonic() + settle
        while time.monotonic() < ends and any(each.boot is None for each in self._links.values()):
            time.sleep(0.02)

    def open(self, number: int) -> None:
        super().open(number)
        self._loop.call_soon_threadsafe(self._server.advanced)
        for link in self._links.values():
            self._loop.call_soon_threadsafe(link.forget)

    def publish(self, message: Message) -> None:
        header = Header(
            protocol=wire.PROTOCOL,
            sender=message.sender,
            settings=self._settings,
            round=message.round,
            evidence=message.evidence,
        )
        payload = None
        if message.state:
            payload = self.codec.encode(message.state).cpu().numpy()
            header.size, header.checksum = len(payload), xxhash.xxh3_64_intdigest(payload.data)
        message = EncodedMessage(header.SerializeToString(), payload)
        for link in self._links.values():
            self._loop.call_soon_threadsafe(link.send, message)

    def frontier(self) -> int:
        """A majority must have come this far, so that one neighbour cannot make a node skip.

        For a node that is new, neighbours that have not come up yet count as being at the start.
        """
        positions = sorted(
            link.position
            for link in list(self._links.values())
            if link.reachable or (self._fresh and link.boot is None)
        )
        return positions[(len(positions) - 1) // 2] if positions else 0

    def close(self, flush: bool = True) -> None:
        async def finish() -> None:
            ends = time.monotonic() + self.mailbox.options.patience * flush
            ends += flush * self.codec.size / self.mailbox.options.min_rate
            while time.monotonic() < ends and not all(
                each.settled for each in self._links.values()
            ):
                await asyncio.sleep(0.005)
            for link in self._links.values():
                await link.close()
            await self._server.stop(grace=1.0 * flush)

        self._wait(finish())

    def _greeting(self) -> Greeting:
        return Greeting(
            protocol=wire.PROTOCOL,
            sender=self._node,
            settings=self._settings,
            round=self.mailbox.round,
            starting=any(map(self.mailbox.excused, self.mailbox.awaited())),
            boot=self._boot,
        )

    def _learn(self, greeting: Greeting) -> None:
        wire.check_agreement(greeting, self._node, self._settings)
        if greeting.sender in self._links:
            self._links[greeting.sender].heard(greeting)
            if self.frontier() >= self.mailbox.round + 2:
                self.mailbox.end_startup()  # The others have gone on; so must this node.

    def _answer(self, greeting: Greeting | None) -> Greeting:
        if greeting is not None:
            self._learn(greeting)
        return self._greeting()
