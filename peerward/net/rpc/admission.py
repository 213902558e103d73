"""Who is calling, and whether they are calling too much."""

import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from cryptography import x509

from peerward.core.refusal import Refused
from peerward.study.certificates import consortium_of, holder

OPEN_CALLS = 4
BURST = 100.0
CALLS_A_SECOND = 20.0
# A neighbour calls as soon as it has connected. A connection still silent after this has failed.
HANDSHAKE_SECONDS = 5.0
_REMEMBERED = 4096


class Caller(NamedTuple):
    """`serial` is that of its certificate, and None in plain text. So is `consortium`."""

    node: int
    serial: int | None = None
    consortium: str | None = None


class Admission:
    def __init__(self, is_member: Callable[[Caller], bool], secure: bool) -> None:
        self._is_member = is_member
        self._secure = secure
        self._open: Counter[object] = Counter()
        self._credit: dict[int | None, tuple[float, float]] = {}
        self._handshakes: deque[float] = deque(maxlen=_REMEMBERED)
        self._connections: dict[str, None] = {}

    def certified(self, context: Any) -> Caller | None:
        """From the caller's certificate; None in plain text."""
        if not self._secure:
            return None
        self.saw(context)
        certificate = x509.load_pem_x509_certificate(context.auth_context()["x509_pem_cert"][0])
        if (node := holder(certificate)) is None:
            raise Refused("identity", "the certificate names no node")
        return Caller(node, certificate.serial_number, consortium_of(certificate.subject))

    @contextmanager
    def call(self, caller: object) -> Iterator[None]:
        if self._open[caller] >= OPEN_CALLS:
            raise Refused("flood", f"more than {OPEN_CALLS} calls at once")
        self._open[caller] += 1
        try:
            yield
        finally:
            self._open -= Counter([caller])

    def charge(self, caller: Caller, calls: int = 1) -> None:
        """A token bucket for each member, and one for everyone else."""
        key, now = caller.node if self._is_member(caller) else None, time.monotonic()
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
