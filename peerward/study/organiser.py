"""Turns the sites' cards into the next roster and certificates. The organiser's folder remembers
what it has signed, so ids stay, numbers rise, and a revoked key never returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import combinations
from pathlib import Path
from typing import Annotated

from cryptography import x509
from pydantic import Field

from peerward.core.addresses import INBOUND
from peerward.core.errors import InputError, brief, unknown
from peerward.core.options import Count, Options, Positive, parse
from peerward.study import certificates
from peerward.study.card import Card
from peerward.study.names import with_names
from peerward.study.options import PRINTABLE
from peerward.study.roster import Member, Roster
from peerward.study.roster_signing import require_connected
from peerward.study.status import MAX_SITES
from peerward.study.study_file import StudyFile

# A certificate that would end this soon is issued anew.
_RENEWED_WITHIN = timedelta(days=60)


class Layout(Options):
    """The keys of a study's settings that are about its members."""

    title: Annotated[str, Field(min_length=1, max_length=64, pattern=PRINTABLE)]
    edges: list[tuple[str, str]] | None = None
    degree: Count | None = None
    weights: dict[str, Positive] | None = None


@dataclass(frozen=True)
class Members:
    """`revoked` are the names of the sites of which a key is newly revoked."""

    roster: Roster
    cards: dict[int, Card]
    revoked: list[str]


def next_members(
    layout: Layout, cards: Sequence[Card], last: StudyFile | None, authority: Path, days: int
) -> Members:
    """Writes nothing. A site of the `last` study whose card is left out is revoked."""
    _require_distinct(layout, cards)
    if last and last.name != layout.title:
        raise InputError(
            f"{authority} belongs to the study {brief(last.name)}. Give another --authority."
        )
    issued = [certificates.read_certificate(each) for each in authority.glob("issued/*.pem")]
    revoked = dict(last.roster.revoked) if last else {}
    for card in cards:
        earlier = (each for each in issued if each.public_key() == card.public_key)
        if any(_serial(each) in revoked for each in earlier):
            raise InputError(
                f"{card.path} has a key that this study has revoked. Leave it out, or have "
                f"{card.content.name} run `peerward card` with --new-key."
            )
    by_id = _with_ids(cards, last, issued)
    ousted = set()
    for each in issued:
        node = certificates.holder(each)
        is_current = node in by_id and each.public_key() == by_id[node].public_key
        if not is_current and _serial(each) not in revoked:
            revoked[_serial(each)] = node
            ousted.add(node)
    names = {node: card.content.name for node, card in by_id.items()}
    weights = {_id_of(name, names): each for name, each in (layout.weights or {}).items()}
    content = {
        "consortium": layout.title,
        "number": last.roster.number + 1 if last else 1,
        "expires": datetime.now(UTC).replace(microsecond=0) + timedelta(days=days),
        "members": {
            node: Member(address=card.content.address, weight=weights.get(node), site=names[node])
            for node, card in by_id.items()
        },
        "edges": _edges(layout, by_id, names),
        "revoked": revoked,
    }
    try:
        roster = parse(Roster, content, "study")
        require_connected(roster)
    except InputError as error:
        raise InputError(with_names(str(error), names)) from None
    before = last.roster.names() if last else {}
    return Members(roster, by_id, [name for node, name in before.items() if node in ousted])


def certificates_for(
    members: Members, last: StudyFile | None, authority: Path, days: int
) -> dict[int, str]:
    """In PEM. A site keeps its certificate for as long as that is good."""
    found, soon = {}, datetime.now(UTC) + _RENEWED_WITHIN
    for node, card in members.cards.items():
        held = last.certificates.get(node) if last else None
        if not held or held.public_key() != card.public_key or held.not_valid_after_utc < soon:
            title = members.roster.consortium
            held = certificates.issue(authority, card.public_key, node, days, title)
        found[node] = certificates.pem_of(held)
    return found


def _serial(certificate: x509.Certificate) -> str:
    return f"{certificate.serial_number:x}"


def _require_distinct(layout: Layout, cards: Sequence[Card]) -> None:
    if not 2 <= len(cards) <= MAX_SITES:
        raise InputError(f"A study has from 2 to {MAX_SITES:,} sites. Give each one's card.")
    for card in cards:
        if card.content.study not in ("", layout.title):
            raise InputError(f"{card.path} is a card for the study {brief(card.content.study)}.")
    for one, other in combinations(cards, 2):
        alike = {
            "name": one.content.name.casefold() == other.content.name.casefold(),
            "key": one.public_key == other.public_key,
            "address": one.content.address == other.content.address != INBOUND,
        }
        if what := next(filter(alike.__getitem__, alike), None):
            raise InputError(f"{one.path} and {other.path} have the same {what}. Leave one out.")


def _with_ids(
    cards: Sequence[Card], last: StudyFile | None, issued: Sequence[x509.Certificate]
) -> dict[int, Card]:
    """A site is known by its key, or else by its name. No id is given to a second site."""
    keys = {node: each.public_key() for node, each in last.certificates.items()} if last else {}
    names = {name.casefold(): node for node, name in last.roster.names().items()} if last else {}
    found = {node: card for node, key in keys.items() for card in cards if card.public_key == key}
    unused = max((certificates.holder(each) or 0 for each in issued), default=-1) + 1
    for card in sorted(cards, key=lambda card: card.content.name.casefold()):
        if card not in found.values():
            node = names.get(card.content.name.casefold(), unused)
            node = unused if node in found else node
            found[node] = card
            unused = max(unused, node + 1)
    return dict(sorted(found.items()))


def _id_of(name: str, names: Mapping[int, str]) -> int:
    def plain(text: str) -> str:
        return text.strip().casefold().replace("-", "_")

    for node, each in names.items():
        if plain(each) == plain(name):
            return node
    raise unknown("site", name, names.values())


def _edges(
    layout: Layout, cards: Mapping[int, Card], names: Mapping[int, str]
) -> list[tuple[int, ...]]:
    """By default, every two sites that can reach each other."""
    if layout.edges is not None:
        return sorted({tuple(sorted(_id_of(n, names) for n in edge)) for edge in layout.edges})
    ids = list(cards)
    distances = _distances(len(ids), layout.degree or len(ids))
    return [
        (ids[a], ids[b])
        for a, b in combinations(range(len(ids)), 2)
        if min(b - a, len(ids) - (b - a)) in distances
        and {cards[ids[a]].content.address, cards[ids[b]].content.address} != {INBOUND}
    ]


def _distances(sites: int, degree: int) -> set[int]:
    """With the sites on a ring, each is joined to those at these distances on either side. They
    grow geometrically, so that any two sites are few edges apart."""
    count, furthest = (degree + 1) // 2, (sites - 1) // 2
    if count > furthest:
        return set(range(sites))
    distances = [0]
    for index in range(count):
        wanted = max(distances[-1] + 1, round(sites ** (index / count)))
        distances.append(min(wanted, furthest - (count - 1 - index)))
    return set(distances[1:])
