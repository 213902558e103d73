"""The newest status of every site, which neighbours pass on to each other. It does no I/O.

Every method may be called from any thread.
"""

import threading
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from peerward.core.errors import brief
from peerward.core.refusal import Refused
from peerward.study.packing import MAX_BYTES
from peerward.study.signed_status import SignedStatus, read_status, sign_status
from peerward.study.signer import Signer
from peerward.study.status import MAX_SITES, Status

# A site asks each neighbour for news this often, and counts it as up until it has missed several.
HEARTBEAT_SECONDS = 5.0
SILENT_SECONDS = 4 * HEARTBEAT_SECONDS


@dataclass(frozen=True)
class Heard:
    """A status, the time at which it came, and the neighbour that sent it. Whoever holds version
    `certified` of that site, or a later one, has seen its certificate."""

    signed: SignedStatus
    at: float
    certified: int
    sender: int | None = None

    @property
    def status(self) -> Status:
        return self.signed.status


class Board:
    """`on_change` is called after every change, in the thread that made it."""

    def __init__(self, own: Status, signer: Signer, clock: Callable[[], float] = time.time) -> None:
        self.own = own
        self.signer = signer
        self.clock = clock
        self.on_change: Callable[[], None] = lambda: None
        # These are replaced and never edited, so they can be read without the lock.
        self.others: dict[int, Heard] = {}
        self._answered: dict[int, float] = {}
        self._linked: set[int] = set()
        self._published: Heard | None = None
        self._changed = threading.Condition()

    def stage(self, **changes: Any) -> None:
        """Changes the site's own status. The other sites hear of it with the next `update`."""
        with self._changed:
            self.own = self.own.model_copy(update=changes)

    @property
    def has_staged(self) -> bool:
        return not self._published or self._published.status is not self.own

    def update(self, **changes: Any) -> None:
        """Changes the site's own status, and signs it. Its version is the time, so it also rises
        across a restart that has lost the run folder."""
        with self._changed:
            now = self.clock()
            version = max(self.own.version + 1, int(now * 1e6))
            self.stage(**changes, version=version, links=self._links())
            certified = self._published.certified if self._published else version
            self._published = Heard(sign_status(self.own, self.signer), now, certified)
            self._changed.notify_all()
        self.on_change()

    def _held(self) -> dict[int, Heard]:
        return self.others | ({self.own.site: self._published} if self._published else {})

    def versions(self) -> dict[int, int]:
        return {site: heard.status.version for site, heard in self._held().items()}

    def own_line(self) -> bytes:
        return self._held()[self.own.site].signed.line()

    def newer_than(self, versions: Mapping[int, int]) -> list[Heard]:
        """What a site with these versions lacks. The most outdated come first, so that none waits
        for ever behind the rest."""
        held = sorted(self._held().items(), key=lambda each: versions.get(each[0], 0))
        return [heard for site, heard in held if heard.status.version > versions.get(site, 0)]

    def news_for(self, neighbour: int, versions: Mapping[int, int]) -> list[Heard]:
        """The same, without what the neighbour hears from that site itself, or has sent here."""
        theirs = self.others.get(neighbour)
        direct = set(theirs.status.links if theirs else ()) - {self.own.site}
        return [
            heard
            for heard in self.newer_than(versions)
            if neighbour not in (heard.sender, heard.status.site)
            and (heard.status.is_awaited or heard.status.site not in direct)
        ]

    def take(
        self, lines: Iterable[bytes], sender: int | None = None, at: float | None = None
    ) -> None:
        """Raises at the first status that no honest neighbour would pass on."""
        before = self.others
        try:
            for count, line in enumerate(lines):
                if count >= MAX_SITES:
                    raise Refused("status", f"the statuses of more than {MAX_SITES:,} sites")
                if signed := read_status(line, self.signer):
                    self._take(signed, sender, self.clock() if at is None else at)
        finally:
            if self.others is not before:
                self.on_change()

    def _take(self, signed: SignedStatus, sender: int | None, at: float) -> None:
        status, site = signed.status, signed.status.site
        if status.run != self.own.run:
            raise Refused("status", f"a replayed status of node {site}, from {brief(status.run)}")
        held = self.others.get(site)
        if site == self.own.site or (held and held.status.version >= status.version):
            return
        signed.verify(self.signer)
        has_room = held or len(self.others) < MAX_SITES
        # A neighbour may not yet have the roster that shuts this site out, so that is no fault.
        if not (has_room and self.signer.is_member(site, signed.certificate)):
            return
        certified = status.version
        if held and held.signed.certificate == signed.certificate:
            certified = held.certified
        with self._changed:
            self.others = self.others | {site: Heard(signed, at, certified, sender)}
            self._changed.notify_all()

    def has_answered(self, neighbour: int) -> None:
        with self._changed:
            self._answered = self._answered | {neighbour: self.clock()}

    def _links(self) -> tuple[int, ...]:
        since = self.clock() - SILENT_SECONDS
        return tuple(sorted(site for site, at in self._answered.items() if at > since))[:MAX_SITES]

    def follow_links(self) -> None:
        """Finds the sites to which a path of answering neighbours leads. Call it every second."""
        links, others = self._links(), self.others
        if links != self.own.links:
            self.update()
        linked, frontier = set[int](), set(links)
        while frontier := (frontier & others.keys()) - linked:
            linked |= frontier
            statuses = [others[site].status for site in frontier]
            frontier = {site for each in statuses if not each.has_left for site in each.links}
        self._linked = linked

    def is_up(self, site: int) -> bool:
        heard = self.others.get(site)
        if not heard or heard.status.has_left:
            return False
        return site in self._linked or self.clock() - heard.at < SILENT_SECONDS

    def wait_until(self, is_so: Callable[[], bool], seconds: float) -> None:
        """It is asked at every change, and now and then, since a site falls silent without one."""
        ends = time.monotonic() + seconds
        with self._changed:
            while not is_so() and (left := ends - time.monotonic()) > 0:
                self._changed.wait(min(left, 0.25))


def lines_of(statuses: Iterable[Heard], versions: Mapping[int, int]) -> dict[int, bytes]:
    """By site, for a neighbour that holds these versions, as far as they fit in one swap."""
    lines, size = {}, 0
    for heard in statuses:
        site = heard.status.site
        line = heard.signed.line(is_short=versions.get(site, 0) >= heard.certified)
        if (size := size + len(line) + 1) <= MAX_BYTES:
            lines[site] = line
    return lines
