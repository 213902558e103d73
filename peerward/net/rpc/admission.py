"""Who is calling, and whether they are calling too much."""

import time
from collections import Counter, deque
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from peerward.net.certificates import node_of
from peerward.net.refusal import Refused

OPEN_CALLS = 4
BURST = 100.0
CALLS_A_SECOND = 20.0
# A neighbour calls as soon as it has connected. A connection still silent after this has failed.
HANDSHAKE_SECONDS = 5.0
_REMEMBERED = 4096


class Admission:
    def __init__(self, neighbours: Collection[int], secure: bool) -> None:
        self._neighbours = frozenset(neighbours)
        self._secure = secure
        self._open: Counter[object] = Counter()
        self._credit: dict[int | None, tuple[float, float]] = {}
        self._handshakes: deque[float] = deque(maxlen=_REMEMBERED)
        self._connections: dict[str, None] = {}

    def certified(self, context: Any) -> int | None:
        """The node id in the caller's certificate; None in plain text."""
        if not self._secure:
            return None
        self.saw(context)
        names = context.auth_context().get("x509_common_name", [b""])
        node = node_of(names[0].decode(errors="replace"))
        if node is None:
            raise Refused("identity", "the certificate names no node")
        return node

    @contextmanager
    def call(self, caller: object) -> Iterator[None]:
        if self._open[caller] >= OPEN_CALLS:
            raise Refused("flood", f"more than {OPEN_CALLS} calls at once")
        self._open[caller] += 1
        try:
            yield
        finally:
            self._open -= Counter([caller])

    def charge(self, sender: int, calls: int = 1) -> None:
        """A token bucket for each neighbour, and one for everyone else."""
        key, now = sender if sender in self._neighbours else None, time.monotonic()
        credit, then = self._credit.get(key, (BURST, now))
        credit = min(BURST, credit + (now - then) * CALLS_A_SECOND)
        if credit < calls:
            raise Refused("flood", f"more than {CALLS_A_SECOND:g} calls a second")
        self._credit[key] = (credit - calls, now)

    # gRPC's core turns away a bad certificate without telling Python. It does say when each
    # handshake begins, so the failures are those that no first call ever follows.

    def handshake(self) -> None:
        self._handshakes.append(time.monotonic())

    def saw(self, context: Any) -> None:
        connection = context.peer()
        if connection not in self._connections:
            self._connections[connection] = None
            if len(self._connections) > _REMEMBERED:
                del self._connections[next(iter(self._connections))]
            if self._handshakes:
                self._handshakes.pop()

    def failed_handshakes(self) -> int:
        count = 0
        while self._handshakes and time.monotonic() - self._handshakes[0] > HANDSHAKE_SECONDS:
            self._handshakes.popleft()
            count += 1
        return count
