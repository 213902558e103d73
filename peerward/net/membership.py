"""The newest roster that a site has seen, which it keeps on disk and passes on."""

from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from pathlib import Path

from peerward.core.errors import InputError, brief
from peerward.core.files import write_text
from peerward.net.certificates import Credentials
from peerward.net.refusal import Refused
from peerward.net.roster import MAX_BYTES, Roster, read_signed

_NOTICE = timedelta(days=14)


class Membership:
    """`watched` is where the site's operator puts a new roster, and `kept` is the node's own copy.

    `warn` and `on_change` are set by whoever runs the links.
    """

    def __init__(
        self, node: int, credentials: Credentials, consortium: str | None, watched: Path, kept: Path
    ) -> None:
        self.roster: Roster | None = None
        self.file = b""
        self.warn: Callable[[str], None] = lambda _: None
        self.on_change: Callable[[Roster | None], None] = lambda _: None
        self._node, self._credentials, self._consortium = node, credentials, consortium
        self._watched, self._kept = watched, kept
        self._seen = b""
        self._warned: set[object] = set()
        if kept.exists():
            try:
                self.roster, self.file = self._read(_bytes_of(kept))
            except Refused as refusal:
                raise InputError(f"{kept} is {refusal.detail}. Restore it, or delete it.") from None

    @property
    def number(self) -> int:
        return self.roster.number if self.roster else 0

    def offer(self, file: bytes) -> None:
        """Takes a newer roster, and raises for any other than the one that it holds."""
        if not file or file == self.file:
            return
        roster, file = self._read(file)
        if roster == self.roster:
            return
        if roster.number <= self.number:
            stale = f"a stale roster: number {roster.number}, and this node holds {self.number}"
            raise Refused("roster", stale)
        if roster.has_expired:
            stale = f"a stale roster: number {roster.number} expired on {roster.expires:%Y-%m-%d}"
            raise Refused("roster", stale)
        if not (self.roster or self._consortium or self._node in roster.members):
            raise Refused("roster", f"roster {roster.number}, which does not list this node")
        before, self.roster, self.file = self.roster, roster, file
        self.save()
        self.on_change(before)

    def save(self) -> None:
        if self.file and self._kept.parent.exists():
            try:
                write_text(self._kept, self.file.decode())
            except OSError as error:
                self.warn(f"cannot keep roster {self.number} in {self._kept}: {error.strerror}")

    def _read(self, file: bytes) -> tuple[Roster, bytes]:
        roster, file = read_signed(file, self._credentials.issuer)
        ours = self._consortium or (self.roster and self.roster.consortium)
        if ours and roster.consortium != ours:
            names = f"{brief(roster.consortium)}, and this node belongs to {brief(ours)}"
            raise Refused("roster", f"a roster of the consortium {names}")
        return roster, file

    def look_for_file(self) -> None:
        try:
            file = _bytes_of(self._watched)
        except OSError:
            return
        if file != self._seen:
            is_first_look, self._seen = not self._seen, file
            try:
                # The file that a site started with is soon older than what its neighbours pass on.
                if not (is_first_look and self._read(file)[0].number < self.number):
                    self.offer(file)
            except Refused as refusal:
                self.warn(f"ignores {self._watched}, which is {refusal.detail}")

    def exclusion(self) -> str | None:
        """Why the roster that this node holds shuts it out."""
        if self.roster and self._node not in self.roster.members:
            return f"is no member of {brief(self.roster.consortium)} in roster {self.number}"
        if self.roster and self.roster.revokes(self._credentials.own.serial_number):
            return f"has a certificate that roster {self.number} revokes"
        return None

    def warn_of_expiry(self) -> None:
        """Once a day for each, from two weeks before."""
        ends = {
            "its certificate": self._credentials.own.not_valid_after_utc,
            "its authority's certificate": self._credentials.issuer.not_valid_after_utc,
            **({f"roster {self.number}": self.roster.expires} if self.roster else {}),
        }
        now = datetime.now(UTC)
        for what, when in ends.items():
            if when - now < _NOTICE and (what, now.date()) not in self._warned:
                self._warned.add((what, now.date()))
                verb = "expires" if when > now else "expired"
                self.warn(f"{what} {verb} on {when:%Y-%m-%d}. Have the authority sign a new one")


def _bytes_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(MAX_BYTES + 1)
