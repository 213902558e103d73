"""One edge: watches the neighbour's health, and keeps messages, rosters and statuses moving."""

import asyncio
import time
from contextlib import suppress
from functools import partial
from typing import Protocol

import grpc

from peerward.core.refusal import Refused
from peerward.net.liveness import Cause, State
from peerward.net.mailbox import Mailbox
from peerward.net.peer_pb2 import Greeting, SignedRoster
from peerward.net.rpc import wire
from peerward.net.rpc.agreement import Agreement
from peerward.net.rpc.outbox import Outbox
from peerward.net.rpc.receiver import Receiver
from peerward.net.rpc.routes import Dialled, Inbound
from peerward.net.rpc.statuses import StatusSwapper
from peerward.study.board import Board
from peerward.study.membership import Membership

# A neighbour counts as down once its port has refused connections for this long.
_UNREACHABLE_SECONDS = 2.0
_REDIAL_SECONDS = 3.0
_GREET_SECONDS = 3.0
_GOODBYE_SECONDS = 1.0


class Node(Protocol):
    """What a link needs of its own node."""

    agreement: Agreement
    mailbox: Mailbox
    membership: Membership | None
    receiver: Receiver

    def greeting(self, to: int | None) -> Greeting: ...

    def learn(self, greeting: Greeting) -> None:
        """Checks a neighbour's greeting, and acts on it."""


class Link:
    def __init__(self, node: int, address: str, route: Dialled | Inbound, own: Node) -> None:
        self.node, self.address, self.route = node, address, route
        self.position = 0
        self.boot: int | None = None
        self.reachable = True
        self.roster = 0
        self.features: frozenset[str] = frozenset()
        # This is the neighbour's last answer, if it was that a roster shuts this node out. Its own
        # calls do not count, since it goes on greeting a revoked site in case that has a new key.
        self.exclusion: str | None = None
        self.statuses: StatusSwapper | None = None
        self._own, self._mailbox = own, own.mailbox
        self._left: int | None = None
        self._heard_at = 0.0
        self._failing_since: float | None = None
        self._has_news = False
        self._suspect, self._must_pull = asyncio.Event(), asyncio.Event()
        self._swapping: asyncio.Task[None] | None = None
        self._pulling: asyncio.Task[bool] | None = None
        self.outbox = Outbox(route, own.mailbox, self._suspect.set)
        self._tasks = [
            *map(asyncio.create_task, (self.outbox.deliver(), self._watch(), self._pull()))
        ]

    def share(self, board: Board) -> None:
        """A neighbour that cannot be dialled does the swapping itself."""
        if isinstance(self.route, Dialled):
            self.statuses = StatusSwapper(self.node, self.route, self._mailbox, board)
            self.statuses.open(self.boot is not None and self.reachable)
            self.statuses.must_poll = self._must_pull.is_set()
            self._tasks.append(asyncio.create_task(self.statuses.run()))

    @property
    def has_finished(self) -> bool:
        return self.node in self._mailbox.run.finished

    @property
    def settled(self) -> bool:
        return self.outbox.is_empty or not self.reachable or self.has_finished

    @property
    def is_welcome(self) -> bool:
        """Whether the neighbour has this node, or had it until its goodbye. One that cannot be
        dialled gives no answers, so only its messages show that."""
        if isinstance(self.route, Inbound):
            return self._mailbox.has_sent_lately(self.node)
        is_there = self.boot is not None and (self.reachable or self._left == self.boot)
        return is_there and not self.exclusion

    @property
    def is_in_step(self) -> bool:
        return self.boot is not None and self.node in self._mailbox.policy.in_state(State.UP)

    def greet_soon(self) -> None:
        self._has_news = True
        self._suspect.set()

    def heard(self, greeting: Greeting) -> None:
        if greeting.boot == self._left:
            return  # An earlier greeting from the same process was still on its way.
        self._mailbox.run.heard(self.node, greeting.incarnation, greeting.finished)
        has_restarted = self.boot not in (None, greeting.boot)
        if self.statuses:
            self.statuses.open(not greeting.leaving, has_restarted)
            self.statuses.must_poll = greeting.pull
        if greeting.finished:
            self.outbox.clear()
            self._mailbox.lost(self.node, Cause.FINISH)
        if greeting.leaving:
            self._left, self.reachable = greeting.boot, False
            self._mailbox.lost(self.node)
            return
        self.features = frozenset(greeting.features)
        self.outbox.met(self.features, has_restarted and not greeting.finished)
        (self._must_pull.set if greeting.pull else self._must_pull.clear)()
        self.boot, self.reachable, self.roster = greeting.boot, True, greeting.roster
        self._heard_at, self._failing_since = time.monotonic(), None
        self.position = greeting.round if greeting.round <= self._mailbox.rounds else 0
        if not greeting.finished:
            self._mailbox.heard(self.node, greeting.starting_hops, greeting.round)

    async def close(self, goodbye: bool = True) -> None:
        """A last greeting tells the neighbour that this node is leaving."""
        for task in filter(None, (*self._tasks, self._swapping)):
            task.cancel()
        if goodbye and self.reachable and self.boot is not None:
            # gRPC cancels a call whose channel is closed, as a task that is still ending may do.
            with suppress(*wire.FAILURES, Refused, TimeoutError, asyncio.CancelledError):
                await self._say_goodbye()
        await self.route.disconnect()

    async def _say_goodbye(self) -> None:
        if isinstance(self.route, Inbound):
            # The end of its Pull call makes it greet, and the reply is the goodbye.
            await self.route.disconnect()
            await self._greet(_GREET_SECONDS + _GOODBYE_SECONDS)
            return
        if self.statuses:
            await self.statuses.deliver(_GOODBYE_SECONDS)
        await self._greet(_GOODBYE_SECONDS, is_last=True)

    async def _greet(self, timeout: float, is_last: bool = False) -> bytes:
        greeting = self._own.greeting(self.node).SerializeToString()
        return await self.route.greet(greeting, timeout, is_last)

    async def _watch(self) -> None:
        """Greets whenever it matters whether the neighbour is alive. Slow is not dead: a node
        answers while it trains."""
        options, answered, worked = self._mailbox.options, False, time.monotonic()
        while True:
            began = time.monotonic()
            self._suspect.clear()
            # Until it has answered, a new connection must carry a call, or the neighbour would
            # report it as a failed handshake.
            idle, self._has_news = answered and self._is_idle(), False
            # Once it is unreachable, short attempts notice sooner that it is back.
            timeout = options.patience if self.reachable else options.patience / 3
            if answered := idle or await self._greeted(timeout):
                worked = time.monotonic()
                await asyncio.sleep(wire.RETRY_SECONDS)
                pause = min(_GREET_SECONDS, max(0.0, options.heartbeat - wire.RETRY_SECONDS))
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._suspect.wait(), pause)
                continue
            self._failing_since = self._failing_since or max(began, self._heard_at)
            now = time.monotonic()
            if now - self._failing_since >= min(_UNREACHABLE_SECONDS, options.patience):
                self.reachable = False
                self._mailbox.lost(self.node, Cause.UNREACHABLE)
                if self.statuses:
                    self.statuses.open(False)
            if now - worked >= min(_REDIAL_SECONDS, options.patience / 3):
                # After a partition, TCP may take minutes to retry on the old connections. gRPC
                # takes as long to give up an attempt to connect, or to look up a name again.
                self.outbox.abandon_offer()
                if self._pulling:
                    # A write to a call whose channel is closed while it connects never returns.
                    self._pulling.cancel()
                await self.route.disconnect()
                worked = now
            await asyncio.sleep(wire.RETRY_SECONDS)

    def _is_idle(self) -> bool:
        """A neighbour that cannot dial this node hears of it only by being greeted."""
        wanted = (
            self._has_news or self._must_pull.is_set() or self.node in self._mailbox.policy.awaited
        )
        return self.outbox.is_empty and not wanted

    async def _greeted(self, timeout: float) -> bool:
        try:
            greeting = Greeting.FromString(await self._greet(timeout))
            if greeting.sender != self.node:
                raise Refused("identity", f"its address is answered by node {greeting.sender}")
            if self._own.membership and greeting.roster != self._own.membership.number:
                self._swap_rosters(shows=greeting.roster < self._own.membership.number)
            if isinstance(self.route, Dialled):  # Otherwise the server has acted on it already.
                self._own.learn(greeting)
            self.exclusion = None
            return True
        except Refused as refusal:
            self._mailbox.refuse(self.node, refusal)
            if refusal.reason == "consortium":
                self._own.agreement.note_difference(self.node, refusal.detail)
        except grpc.aio.AioRpcError as error:
            self._note_error(error.code(), error.details() or "")
        except TimeoutError:
            pass
        except wire.FAILURES:
            self._mailbox.refuse(self.node, Refused("malformed", "its reply is not a Greeting"))
        return False

    def _note_error(self, code: grpc.StatusCode, detail: str) -> None:
        if code == grpc.StatusCode.PERMISSION_DENIED:
            reason, membership = detail.partition(":")[0], self._own.membership
            if reason in ("stranger", "unlisted", "elsewhere"):
                self._swap_rosters()
            if reason == "elsewhere":  # This node is a member, and the roster will say where.
                return
            self._mailbox.refuse(self.node, Refused("unwelcome", f"it answered {detail!r}"))
            if reason == "consortium":
                self._own.agreement.note_difference(
                    self.node, f"node {self.node} answered {detail[:600]!r}"
                )
            self.exclusion = detail[:200] if reason in ("unlisted", "revoked") else None
            if reason == "revoked" or (
                reason == "stranger" and not (membership and membership.file)
            ):
                # It is up and will not have this node, so waiting for it to start is no use.
                self._mailbox.lost(self.node)
        elif "proxy" in detail.lower():
            self._mailbox.refuse(self.node, Refused("proxy", repr(detail)))
        elif any(word in detail.lower() for word in ("ssl", "tls", "certificate", "verification")):
            self._mailbox.refuse(self.node, Refused("tls", repr(detail)))

    def _swap_rosters(self, shows: bool = True) -> None:
        """In a task of its own, since greetings must go on while a large roster travels."""
        membership, busy = self._own.membership, self._swapping and not self._swapping.done()
        if membership and isinstance(self.route, Dialled) and not busy:
            self._swapping = asyncio.create_task(self._swap(self.route, membership, shows))

    async def _swap(self, route: Dialled, membership: Membership, shows: bool) -> None:
        ours = SignedRoster(file=membership.file if shows else b"")
        patience = self._mailbox.options.patience
        try:
            reply = await route.ask("SwapRosters", ours.SerializeToString(), patience)
            membership.offer(SignedRoster.FromString(reply).file)
        except Refused as refusal:
            self._mailbox.refuse(self.node, refusal)
        except wire.FAILURES:
            pass
        await asyncio.sleep(wire.RETRY_SECONDS)

    async def _pull(self) -> None:
        while await self._must_pull.wait() and isinstance(self.route, Dialled):
            work = partial(self._own.receiver.pull, self.node, self._own.greeting(self.node))
            # The call is a task of its own, as closing its channel cancels whoever awaits it.
            self._pulling = asyncio.create_task(self.route.exchange(work, "Pull"))
            if await asyncio.gather(self._pulling, return_exceptions=True) != [True]:
                self.greet_soon()  # It may be leaving, and can say so only in a reply.
                await asyncio.sleep(wire.RETRY_SECONDS)
