"""A server and one link a neighbour, on an event loop in a thread of its own."""

import asyncio
import secrets
import threading
import time
from collections.abc import Coroutine, Mapping, Set
from functools import partial
from typing import Any, TypeVar

import grpc

from peerward.core.addresses import INBOUND
from peerward.core.errors import RunError
from peerward.core.events import RosterFollowed, Warned
from peerward.core.refusal import Refused
from peerward.net.codec import Codec
from peerward.net.mailbox import Mailbox
from peerward.net.messages import Message
from peerward.net.peer_pb2 import Greeting, Header
from peerward.net.rpc import wire
from peerward.net.rpc.agreement import Agreement
from peerward.net.rpc.link import Link
from peerward.net.rpc.outgoing import Outgoing
from peerward.net.rpc.proof import Challenge
from peerward.net.rpc.receiver import Receiver
from peerward.net.rpc.routes import Dialled, Inbound
from peerward.net.rpc.server import Server
from peerward.net.transport import Transport
from peerward.net.waiting import all_near, majority_round
from peerward.study.board import Board
from peerward.study.certificates import Credentials
from peerward.study.membership import Membership

_ROSTER_SECONDS = 0.5
# A node that leaves in the middle of a run waits this long for its last message to go out.
_HURRIED_SECONDS = 2.0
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
    """Call `listen`, unless the node only dials out, and then `connect`. `settings` are what
    neighbours must agree on. With a `membership`, its roster decides who the neighbours are."""

    def __init__(
        self,
        node: int,
        neighbours: tuple[int, ...],
        codec: Codec,
        mailbox: Mailbox,
        settings: Mapping[str, str],
        credentials: Credentials | None = None,
        first_model: str | None = None,
        membership: Membership | None = None,
        proxy: str | None = None,
    ) -> None:
        super().__init__(neighbours, codec, mailbox)
        self.id, self.credentials, self.membership = node, credentials, membership
        self.board: Board | None = None
        mailbox.run.node = node
        self.agreement = Agreement(mailbox.run, settings, first_model, membership)
        if first_model:
            # A user's script goes on without a neighbour that differs, where a node would wait.
            self.agreement.on_difference = mailbox.lost
        self.receiver = Receiver(self.agreement, codec, mailbox)
        self._features = [wire.COMPACT] * bool(codec.copies)
        self._features += [wire.QUORUM] * bool(mailbox.options.quorum)
        self._proxy, self._leaving = proxy, False
        self._has_finished = False
        # This is when each neighbour last asked for statuses.
        self._asked: dict[int, float] = {}
        self._certificates: dict[int, bytes] = {}
        self._began = time.monotonic()
        self._boot = secrets.randbits(64)
        self._fresh = mailbox.round <= 1
        # This is replaced and never edited, as the node's own thread reads it.
        self._links: dict[int, Link] = {}
        self._latest: Outgoing | None = None
        self._roster_noted = 0
        self._told: set[int] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        self._loop = _shared_loop()
        self._server: Server | None = None

    def _wait(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    def listen(self, address: str) -> int:
        """Returns the port, which the system picks if the address gives 0."""
        self._server = Server(self)
        return self._wait(self._server.start(address))

    def connect(self, addresses: Mapping[int, str], settle: float = 0.0) -> None:
        """Waits up to `settle` seconds to learn how far the neighbours have come. One that has no
        address was lost before it could give one."""

        async def link() -> None:
            for node in self.neighbours:
                if node in addresses:
                    self._add_link(node, addresses[node])
                else:
                    self.mailbox.lost(node)
            if membership := self.membership:
                membership.warn = lambda text: self.mailbox.note(Warned(text))
                membership.on_change = self._follow_roster
                membership.save()
                self._follow_roster(set())
                self._spawn(self._watch_membership(membership))

        self._wait(link())
        self.await_neighbours(settle)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    def _add_link(self, node: int, address: str) -> None:
        route: Dialled | Inbound = Inbound()
        if address != INBOUND:
            dial = partial(wire.open_channel, grpc.aio, address, node, self.credentials)
            route = Dialled(partial(dial, proxy=self._proxy), partial(self._challenge, node))
        self._links = self._links | {node: Link(node, address, route, self)}
        if self._latest:
            self._links[node].outbox.send(self._latest)
        if self.board:
            self._links[node].share(self.board)

    def share(self, board: Board) -> None:
        def wake() -> None:
            for link in self._links.values():
                if link.statuses:
                    link.statuses.wake()

        async def begin() -> None:
            self.board = board
            for link in self._links.values():
                link.share(board)

        def on_change() -> None:
            self._loop.call_soon_threadsafe(wake)

        board.on_change = on_change
        self._wait(begin())

    def asked_for_statuses(self, node: int) -> None:
        self._asked[node] = time.monotonic()

    def _challenge(self, node: int) -> Challenge | None:
        if not (self.membership and self.credentials):
            return None
        revoked, consortium = self.membership.revoked.of(node), self.membership.consortium
        if not (revoked or consortium):
            return None
        return Challenge(node, self.credentials, revoked, consortium, self._certificates)

    async def _watch_membership(self, membership: Membership) -> None:
        while True:
            membership.look_for_file()
            membership.warn_of_expiry()
            await asyncio.sleep(_ROSTER_SECONDS)

    def _follow_roster(self, revoked: Set[int | None]) -> None:
        """A link is made anew if its node has moved, or is among those that have newly had a
        certificate `revoked`."""
        if self.membership is None or self._leaving:
            return
        roster, addresses = (
            self.membership.roster,
            {n: each.address for n, each in self._links.items()},
        )
        addresses = roster.neighbours(self.id) if roster else addresses
        for node, link in self._links.items():
            is_revoked = node in revoked or None in revoked
            if is_revoked or addresses.get(node) != link.address:
                self._links = {n: each for n, each in self._links.items() if n != node}
                self._bytes_sent += link.outbox.written
                self._spawn(link.close(goodbye=False))
                if is_revoked:
                    self.mailbox.discard(node)
        if roster:
            self.mailbox.set_members(addresses)
            self.neighbours, self.weights = tuple(addresses), roster.weights()
        for node, address in addresses.items():
            if node not in self._links:
                self._add_link(node, address)
            self._links[node].greet_soon()
        if roster and roster.number != self._roster_noted:
            self._roster_noted = roster.number
            self.mailbox.note(RosterFollowed(roster.number, self.neighbours))

    def inbound(self, node: int) -> Inbound | None:
        route = self._links[node].route if node in self._links else None
        return route if isinstance(route, Inbound) else None

    def await_neighbours(self, seconds: float) -> None:
        """Waits for a while until every neighbour has answered, whether or not it agrees, and
        until a newer roster that one of them holds has come and named the rest."""
        ends, differing = time.monotonic() + seconds, self.agreement.differences
        while time.monotonic() < ends and any(
            (link.boot is None and node not in differing)
            or (self.membership and link.roster > self.membership.number)
            for node, link in self._links.items()
        ):
            time.sleep(0.02)

    def open(self, number: int) -> None:
        if reason := self.membership and self.membership.exclusion():
            raise RunError(f"Node {self.id} {reason}, so it stops. Finished rounds are safe.")
        is_new = number != self.mailbox.round
        super().open(number)
        self.mailbox.policy.takes_newer = self.others_go_on()
        if number > 1:
            self.agreement.first_model = None
        self._loop.call_soon_threadsafe(self._advance, is_new)

    def _advance(self, is_new: bool) -> None:
        self._latest = None
        self.receiver.advanced()
        for link in self._links.values():
            link.outbox.forget()
            if is_new and self.mailbox.options.quorum:
                link.greet_soon()  # A slow neighbour must know how far this node has come.

    def publish(self, message: Message) -> None:
        header = Header(
            protocol=wire.PROTOCOL,
            sender=message.sender,
            settings=self.agreement.offer(),
            round=message.round,
            features=self._features,
            run=self.mailbox.run.name,
            incarnation=self.mailbox.run.incarnation,
            scores=message.scores,
            repeat=message.is_repeat,
        )
        outgoing = Outgoing(message, header, self.codec)
        # The usual form is encoded here, so that the links' thread is not held up by it.
        _ = outgoing.compact if message.change else outgoing.plain
        self._loop.call_soon_threadsafe(self._send, outgoing)

    def _send(self, outgoing: Outgoing) -> None:
        self._latest = outgoing
        for link in self._links.values():
            if not link.has_finished:
                link.outbox.send(outgoing)

    def bytes_sent(self) -> int:
        async def total() -> int:
            return self._bytes_sent + sum(
                link.outbox.written + (link.outbox.unwritten if link.is_in_step else 0)
                for link in self._links.values()
            )

        return self._wait(total())

    def others_go_on(self) -> bool:
        return any(wire.QUORUM in link.features for link in self._links.values())

    def exclusion(self) -> str | None:
        links = self._links.values()
        answers = [link.exclusion for link in links if link.exclusion]
        return answers[0] if answers and not any(link.is_welcome for link in links) else None

    def frontier(self) -> int:
        """A majority must have come this far, so that one neighbour cannot make a node skip.

        For a node that is new, neighbours that have not come up yet count as being at the start,
        until it has waited `patience` for them.
        """
        is_early = self._fresh and time.monotonic() - self._began < self.mailbox.options.patience
        positions = [
            link.position
            for link in list(self._links.values())
            if (is_early if link.boot is None else link.reachable)
        ]
        return majority_round(positions)

    def all_vouch(self, number: int) -> bool:
        links = list(self._links.values())
        return all_near([link.position for link in links if link.reachable], number)

    def finish(self) -> None:
        async def tell() -> None:
            await self._flush(self.mailbox.options.patience)
            self._has_finished = True
            for link in self._links.values():
                link.greet_soon()

        if not self._has_finished:
            self.mailbox.run.finish()
            self._wait(tell())

    async def _flush(self, seconds: float, while_it_moves: bool = True) -> None:
        """Waits for what was published to arrive, for `seconds` after the last bytes went out."""
        ends, written = time.monotonic() + seconds, 0
        latest = ends + self.codec.size / self.mailbox.options.min_rate
        while time.monotonic() < ends and not all(each.settled for each in self._links.values()):
            await asyncio.sleep(0.005)
            now_written = sum(each.outbox.written for each in self._links.values())
            if while_it_moves and now_written > written:
                ends, written = min(latest, time.monotonic() + seconds), now_written

    def close(self, flush: bool = True) -> None:
        async def leave() -> None:
            if flush and not self._has_finished:
                await self._flush(_HURRIED_SECONDS, while_it_moves=False)
            await self._await_polls()
            self._leaving = True
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*(link.close() for link in self._links.values()))
            if self._server:
                await self._server.stop(grace=1.0)

        self._wait(leave())

    async def _await_polls(self) -> None:
        """A neighbour that only dials out gets the last statuses when it next asks."""
        began = time.monotonic()
        while self.board and time.monotonic() - began < _HURRIED_SECONDS:
            live = (n for n, link in self._links.items() if link.reachable and self.inbound(n))
            if all(self._asked.get(node, began) >= began for node in live):
                return
            await asyncio.sleep(0.02)

    def greeting(self, to: int | None) -> Greeting:
        return Greeting(
            protocol=wire.PROTOCOL,
            sender=self.id,
            settings=self.agreement.offer(),
            round=self.mailbox.round,
            starting_hops=self.mailbox.policy.starting_hops(),
            boot=self._boot,
            leaving=self._leaving,
            features=self._features,
            roster=self.membership.number if self.membership else 0,
            pull=to is not None and self.inbound(to) is not None,
            run=self.mailbox.run.name,
            incarnation=self.mailbox.run.incarnation,
            finished=self._has_finished,
            finished_receiver=0 if to is None else self.mailbox.run.finished.get(to, 0),
        )

    def learn(self, greeting: Greeting) -> None:
        self.agreement.check(greeting)
        if link := self._links.get(greeting.sender):
            self._check_link(greeting)
            link.heard(greeting)
            self.mailbox.see_frontier(self.frontier())

    def _check_link(self, greeting: Greeting) -> None:
        node = greeting.sender
        if self._server is None and not greeting.pull:
            self.mailbox.lost(node)
            fix = f"node {node} must list node {self.id} as '{INBOUND}'"
            raise Refused("settings", f"node {self.id} only dials out, so {fix}")
        if self.codec.copies and wire.COMPACT not in greeting.features and node not in self._told:
            self._told.add(node)
            text = f"node {node} has another network.wire, so the link to it is not compact"
            self.mailbox.note(Warned(text))
