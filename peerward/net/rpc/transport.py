"""A server and one link a neighbour, on an event loop in a thread of its own."""

import asyncio
import secrets
import threading
import time
from collections.abc import Coroutine, Mapping
from functools import partial
from typing import Any, TypeVar

import grpc
import xxhash

from peerward.net.certificates import Credentials
from peerward.net.codec import Codec
from peerward.net.mailbox import Mailbox
from peerward.net.messages import Message
from peerward.net.peer_pb2 import Greeting, Header
from peerward.net.rpc import wire
from peerward.net.rpc.agreement import Agreement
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


def majority_round(positions: list[int]) -> int:
    """The latest round that more than half of these have come to."""
    return sorted(positions)[(len(positions) - 1) // 2] if positions else 0


def all_near(positions: list[int], number: int) -> bool:
    """Neighbours that are in step with each other may be one round apart."""
    return len(positions) > 1 and min(positions) >= number - 1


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
        first_model: str | None = None,
    ) -> None:
        super().__init__(neighbours, codec, mailbox)
        self._node, self._credentials = node, credentials
        self.agreement = Agreement(node, settings, first_model)
        if first_model:
            # A user's script goes on without a neighbour that differs, where a node would wait.
            self.agreement.on_difference = mailbox.lost
        self._leaving = False
        self._boot = secrets.randbits(64)
        self._fresh = mailbox.round <= 1
        self._links: dict[int, Link] = {}
        self._loop = _shared_loop()
        self._server = Server(
            node, neighbours, self.agreement, codec, mailbox, self._answer, credentials
        )

    def _wait(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    def listen(self, address: str) -> int:
        """Returns the port, which the system picks if the address gives 0."""
        return self._wait(self._server.start(address))

    def connect(self, addresses: Mapping[int, str], settle: float = 0.0) -> None:
        """Waits up to `settle` seconds to learn how far the neighbours have come. One that has no
        address was lost before it could give one."""

        async def link() -> None:
            for node in self.neighbours:
                if node not in addresses:
                    self.mailbox.lost(node)
                    continue
                dial = partial(
                    wire.open_channel, grpc.aio, addresses[node], node, self._credentials
                )
                self._links[node] = Link(node, dial, self.mailbox, self._greeting, self._learn)

        self._wait(link())
        self.await_neighbours(settle)

    def await_neighbours(self, seconds: float) -> None:
        """Waits for a while until every neighbour has answered, whether or not it agrees."""
        ends, differing = time.monotonic() + seconds, self.agreement.differences
        while time.monotonic() < ends and any(
            link.boot is None and node not in differing for node, link in self._links.items()
        ):
            time.sleep(0.02)

    def open(self, number: int) -> None:
        super().open(number)
        if number > 1:
            self.agreement.first_model = None
        self._loop.call_soon_threadsafe(self._server.advanced)
        for link in self._links.values():
            self._loop.call_soon_threadsafe(link.forget)

    def publish(self, message: Message) -> None:
        header = Header(
            protocol=wire.PROTOCOL,
            sender=message.sender,
            settings=self.agreement.offer(),
            round=message.round,
            evidence=message.evidence,
        )
        payload = None
        if message.state:
            payload = self.codec.encode(message.state).cpu().numpy()
            header.size, header.checksum = len(payload), xxhash.xxh3_64_intdigest(payload.data)
        encoded = EncodedMessage(header.SerializeToString(), payload)
        for link in self._links.values():
            self._loop.call_soon_threadsafe(link.send, encoded)

    def frontier(self) -> int:
        """A majority must have come this far, so that one neighbour cannot make a node skip.

        For a node that is new, neighbours that have not come up yet count as being at the start.
        """
        positions = [
            link.position
            for link in list(self._links.values())
            if link.reachable or (self._fresh and link.boot is None)
        ]
        return majority_round(positions)

    def all_vouch(self, number: int) -> bool:
        links = list(self._links.values())
        return all_near([link.position for link in links if link.reachable], number)

    def close(self, flush: bool = True) -> None:
        async def finish() -> None:
            ends = time.monotonic() + self.mailbox.options.patience * flush
            ends += flush * self.codec.size / self.mailbox.options.min_rate
            while time.monotonic() < ends and not all(
                each.settled for each in self._links.values()
            ):
                await asyncio.sleep(0.005)
            self._leaving = True
            await asyncio.gather(*(link.close() for link in self._links.values()))
            await self._server.stop(grace=1.0)

        self._wait(finish())

    def _greeting(self) -> Greeting:
        hops = self.mailbox.starting_hops()
        return Greeting(
            protocol=wire.PROTOCOL,
            sender=self._node,
            settings=self.agreement.offer(),
            round=self.mailbox.round,
            starting=hops == 1,
            starting_hops=hops,
            boot=self._boot,
            leaving=self._leaving,
        )

    def _learn(self, greeting: Greeting) -> None:
        self.agreement.check(greeting)
        if greeting.sender in self._links:
            self._links[greeting.sender].heard(greeting)
            if self.frontier() >= self.mailbox.round + 2:
                self.mailbox.end_startup()  # The others have gone on; so must this node.

    def _answer(self, greeting: Greeting | None) -> Greeting:
        if greeting is not None:
            self._learn(greeting)
        return self._greeting()
