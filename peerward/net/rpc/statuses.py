"""Keeps the boards at the two ends of a link alike, with three kinds of call.

A *push* has the statuses that are news to the other end. A *poll* has a checksum of the caller's
versions. If the other end's differs, a *swap* follows, in which both list their versions and send
all that the other lacks. So a push that was lost, or left out, is made good by the next poll.
"""

import asyncio
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from peerward.core.refusal import Refused
from peerward.net.mailbox import Mailbox
from peerward.net.peer_pb2 import Statuses
from peerward.net.rpc import wire
from peerward.net.rpc.routes import Dialled
from peerward.study import packing
from peerward.study.board import HEARTBEAT_SECONDS, Board, lines_of

MAX_BYTES = 2 * packing.MAX_BYTES
# This keeps a link well within the limit on calls a second.
_PAUSE_SECONDS = 0.15
# A neighbour that cannot dial this node cannot push to it, so it is polled this often.
_POLL_SECONDS = 0.5


def _message(board: Board, lines: Iterable[bytes] = (), **more: Any) -> Statuses:
    own, statuses = board.own, packing.packed(b"\n".join(lines))
    return Statuses(
        sender=own.site, run=own.run, incarnation=own.incarnation, statuses=statuses, **more
    )


def _swap(board: Board, theirs: Mapping[int, int]) -> Statuses:
    lines = lines_of(board.newer_than(theirs), theirs)
    return _message(board, lines.values(), versions=board.versions())


def _checksum(board: Board) -> int:
    return sum(board.versions().values()) % (1 << 64)


def _take(board: Board, sender: int, theirs: Statuses) -> None:
    board.has_answered(sender)
    board.take(packing.unpacked(theirs.statuses, "status").splitlines(), sender)


def answer(board: Board, sender: int, request: Statuses) -> tuple[Statuses, bool]:
    """The reply to any of the calls, and whether the caller then has all of this board."""
    _take(board, sender, request)
    if request.versions:
        return _swap(board, request.versions), True
    if request.HasField("checksum") and request.checksum != _checksum(board):
        return _message(board, versions=board.versions()), False
    return _message(board), request.HasField("checksum")


class StatusSwapper:
    """The calling end. It calls only while `is_open`, which a greeting of this run sets."""

    def __init__(self, node: int, route: Dialled, mailbox: Mailbox, board: Board) -> None:
        self._node, self._route, self._mailbox, self._board = node, route, mailbox, board
        self.must_poll = False
        self._is_open = False
        self._theirs: dict[int, int] | None = None
        self._polled = 0.0
        self._news = asyncio.Event()

    def open(self, is_open: bool, has_restarted: bool = False) -> None:
        if has_restarted or is_open != self._is_open:
            self._is_open, self._theirs = is_open, None
            self._news.set()

    def wake(self) -> None:
        self._news.set()

    async def run(self) -> None:
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._news.wait(), _POLL_SECONDS)
            self._news.clear()
            is_due = self.must_poll or time.monotonic() - self._polled >= HEARTBEAT_SECONDS
            if await self.deliver(self._mailbox.options.patience, polls=is_due):
                await asyncio.sleep(_PAUSE_SECONDS)

    async def deliver(self, timeout: float, polls: bool = False) -> bool:
        """Returns whether it made a call."""
        if not self._is_open:
            return False
        if self._theirs is not None and not polls:
            return await self._push(self._theirs, timeout)
        await self._poll(timeout)
        return True

    async def _push(self, theirs: dict[int, int], timeout: float) -> bool:
        news = self._board.news_for(self._node, theirs)
        lines = lines_of(news, theirs)
        if lines and await self._call(_message(self._board, lines.values()), timeout):
            sent = (heard.status for heard in news if heard.status.site in lines)
            theirs.update({status.site: status.version for status in sent})
        return bool(lines)

    async def _poll(self, timeout: float) -> None:
        self._polled, ours = time.monotonic(), self._board.versions()
        reply = await self._call(_message(self._board, checksum=_checksum(self._board)), timeout)
        if reply and reply.versions:
            reply = await self._call(_swap(self._board, reply.versions), timeout)
        if reply:
            self._theirs = dict(reply.versions) or ours

    async def _call(self, request: Statuses, timeout: float) -> Statuses | None:
        # The call is a task of its own, as closing its channel cancels whoever awaits it.
        asking = self._route.ask("SwapStatuses", request.SerializeToString(), timeout)
        (reply,) = await asyncio.gather(asyncio.create_task(asking), return_exceptions=True)
        if not isinstance(reply, bytes):
            self._theirs = None  # The link's greetings tell why.
            return None
        try:
            theirs = wire.decoded(Statuses, reply, MAX_BYTES)
            self._mailbox.run.check(self._node, theirs.run, theirs.incarnation)
            _take(self._board, self._node, theirs)
        except Refused as refusal:
            self._mailbox.refuse(self._node, refusal)
            return None
        return theirs
