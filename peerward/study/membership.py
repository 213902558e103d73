"""The newest roster that a site has seen, which it keeps on disk and passes on."""

from collections.abc import Callable, Set
from datetime import UTC, datetime, timedelta
from pathlib import Path

from peerward.core.errors import InputError, brief
from peerward.core.files import write_text
from peerward.core.refusal import Refused
from peerward.study.certificates import Credentials, consortium_of
from peerward.study.revocations import Revocations
from peerward.study.roster import MAX_BYTES, Roster, read_signed

_NOTICE = timedelta(days=14)


class Membership:
    """`watched` is where the site's operator puts a new roster, and `kept` is the node's own copy.

    `warn` and `on_change` are set by whoever runs the links. `on_change` gets the nodes that have
    newly had a certificate revoked, where None stands for any. `keys` is the site's `tls.folder`.
    `read_watched` takes the roster out of a file that holds more.
    """

    def __init__(
        self,
        node: int,
        credentials: Credentials,
        consortium: str | None,
        watched: Path,
        kept: Path,
        keys: Path | None = None,
        read_watched: Callable[[Path], bytes] | None = None,
    ) -> None:
        self.roster: Roster | None = None
        self.file = b""
        self.warn: Callable[[str], None] = lambda _: None
        self.on_change: Callable[[Set[int | None]], None] = lambda _: None
        certified = consortium_of(credentials.own.subject)
        if consortium and certified not in (None, consortium):
            raise InputError(
                f"The site's 'consortium' is {brief(consortium)}, and its certificate is for "
                f"{brief(certified)}. Correct the key, or have another certificate signed."
            )
        self._node, self.credentials, self._consortium = node, credentials, consortium or certified
        self.revoked = Revocations([keys or watched.parent, kept.parent])
        self._watched, self._kept = watched, kept
        self._read_watched = read_watched or _bytes_of
        self._seen, self._own_number = b"", 0
        self._newly_revoked: set[int | None] = set()
        self._announced = 0
        self._warned: set[object] = set()
        if kept.exists():
            try:
                self.roster, self.file = self._read(_bytes_of(kept))
            except Refused as refusal:
                raise InputError(f"{kept} is {refusal.detail}. Restore it, or delete it.") from None

    @property
    def number(self) -> int:
        return self.roster.number if self.roster else 0

    @property
    def consortium(self) -> str | None:
        """As its certificate, the site's file or its roster names it."""
        return self._consortium or (self.roster.consortium if self.roster else None)

    def offer(self, file: bytes, is_own: bool = False) -> None:
        """Takes a newer roster, and raises for any other than the one that it holds.

        An expired one from a neighbour could bring back a member that has been removed since. One
        that `is_own`, from the site's operator, is still the newest word on who belongs.
        """
        if not file or file == self.file:
            return
        try:
            self._take(*self._read(file), is_own)
        finally:
            self._announce()

    def _announce(self) -> None:
        """A roster and its revocations take effect together."""
        holders, self._newly_revoked = self._newly_revoked, set()
        if holders or self.number != self._announced:
            self._announced = self.number
            self.save()
            self.on_change(holders)

    def _take(self, roster: Roster, file: bytes, is_own: bool) -> None:
        if roster == self.roster:
            return
        if roster.number <= self.number:
            stale = f"a stale roster: number {roster.number}, and this node holds {self.number}"
            raise Refused("roster", stale)
        if roster.has_expired and not (is_own and self._node in roster.members):
            stale = f"a stale roster: number {roster.number} expired on {roster.expires:%Y-%m-%d}"
            raise Refused("roster", stale)
        if not (self.roster or self._consortium or self._node in roster.members):
            raise Refused("roster", f"roster {roster.number}, which does not list this node")
        self.roster, self.file = roster, file

    def save(self) -> None:
        for file in self.revoked.save():
            # A new run would learn them from the operator's roster, if that is the newest.
            if self.file and self._own_number < self.number and file not in self._warned:
                self._warned.add(file)
                self.warn(
                    f"cannot write {file}. Put the newest roster in {self._watched} before a new "
                    "run"
                )
        if self.file and self._kept.parent.exists():
            try:
                write_text(self._kept, self.file.decode())
            except OSError as error:
                self.warn(f"cannot keep roster {self.number} in {self._kept}: {error.strerror}")

    def _read(self, file: bytes) -> tuple[Roster, bytes]:
        """The revocations of any roster that the authority has signed hold, even if it is
        refused."""
        roster, file = read_signed(file, self.credentials.issuer)
        self._newly_revoked |= self.revoked.add(roster.revoked)
        if (ours := self.consortium) and roster.consortium != ours:
            names = f"{brief(roster.consortium)}, and this node belongs to {brief(ours)}"
            raise Refused("roster", f"a roster of the consortium {names}")
        return roster, file

    def look_for_file(self) -> None:
        try:
            file = self._read_watched(self._watched)
        except OSError:
            return
        if file != self._seen:
            is_first_look, self._seen = not self._seen, file
            try:
                self._own_number = self._read(file)[0].number
                # The file that a site started with is soon older than what its neighbours pass on.
                if not (is_first_look and self._own_number < self.number):
                    self.offer(file, is_own=is_first_look)
            except Refused as refusal:
                self.warn(f"ignores {self._watched}, which is {refusal.detail}")
            self._announce()

    def exclusion(self) -> str | None:
        """Why the roster that this node holds shuts it out."""
        if self.roster and self._node not in self.roster.members:
            return f"is no member of {brief(self.roster.consortium)} in roster {self.number}"
        if self.credentials.own.serial_number in self.revoked:
            return "has a certificate that a roster revokes"
        return None

    def warn_of_expiry(self) -> None:
        """Once a day for each, from two weeks before."""
        ends = {
            "its certificate": self.credentials.own.not_valid_after_utc,
            "its authority's certificate": self.credentials.issuer.not_valid_after_utc,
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


def names_in(membership: Membership | None) -> dict[int, str]:
    """The sites' names, where a roster gives them."""
    return membership.roster.names() if membership and membership.roster else {}
