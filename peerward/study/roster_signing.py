"""Makes the authority's next roster from a file that lists the members."""

import re
from datetime import UTC, datetime, timedelta
from itertools import combinations
from pathlib import Path
from typing import Any

import networkx as nx
from pydantic import Field

from peerward.core.addresses import INBOUND, NodeId
from peerward.core.errors import InputError, brief, listed
from peerward.core.files import make_folder, read_text, write_text
from peerward.core.options import Count, Options, parse
from peerward.core.refusal import Refused
from peerward.core.settings import read_yaml, tidy_keys
from peerward.study import certificates
from peerward.study.roster import FILE, MAX_BYTES, Member, Roster, read_signed


class _Listing(Options):
    consortium: str
    members: dict[NodeId, Member]
    edges: list[tuple[NodeId, NodeId]] | None = None
    revoked: list[str | int] = Field(default_factory=list)
    number: Count | None = None


def sign_roster(listing: Path, authority: Path, out: Path, days: int = 90) -> Roster:
    """The authority's folder keeps the last roster, so that numbers rise and revocations stay."""
    issuer = certificates.read_certificate(authority / certificates.AUTHORITY)
    key = certificates.read_key(authority / certificates.AUTHORITY_KEY)
    wanted, last = _read_listing(listing), None
    if (authority / FILE).exists():
        try:
            last, _ = read_signed(read_text(authority / FILE, MAX_BYTES).encode(), issuer)
        except Refused as refusal:
            raise InputError(f"{authority / FILE} is {refusal.detail}. Restore it.") from None
    number = wanted.number or (last.number + 1 if last else 1)
    if last and number <= last.number:
        raise InputError(f"Roster {last.number} has been signed already. Remove 'number'.")
    revoked = dict(_revocation(each, listing.parent, authority) for each in wanted.revoked)
    content = {
        "consortium": wanted.consortium,
        "number": number,
        "expires": datetime.now(UTC).replace(microsecond=0) + timedelta(days=days),
        "members": wanted.members,
        "edges": _edges(wanted),
        "revoked": (last.revoked if last else {}) | revoked,
    }
    roster = parse(Roster, content, "roster")
    require_connected(roster)
    if len(file := roster.signed(key)) > MAX_BYTES:
        raise InputError(f"The roster is past the limit of {MAX_BYTES:,} bytes. List fewer edges.")
    path = out / FILE if out.is_dir() or not out.suffix else out
    make_folder(path.parent)
    for each in (authority / FILE, path):
        write_text(each, file.decode())
    return roster


def _read_listing(path: Path) -> _Listing:
    tree = tidy_keys(read_yaml(path))
    if isinstance(members := tree.get("members"), dict):
        tree["members"] = {
            node: tidy_keys(entry) if isinstance(entry, dict) else {"address": entry or INBOUND}
            for node, entry in members.items()
        }
    return parse(_Listing, {key: value for key, value in tree.items() if value is not None})


def _edges(wanted: _Listing) -> list[tuple[int, ...]]:
    """By default, every two members that can reach each other."""
    if wanted.edges is not None:
        return sorted({tuple(sorted(edge)) for edge in wanted.edges})
    listening = {node for node, member in wanted.members.items() if member.address != INBOUND}
    return [pair for pair in combinations(sorted(wanted.members), 2) if listening & set(pair)]


def require_connected(roster: Roster) -> None:
    graph = nx.Graph(roster.edges)
    graph.add_nodes_from(roster.members)
    if not nx.is_connected(graph):
        apart = min(nx.connected_components(graph), key=len)
        raise InputError(
            f"No edge joins node {listed(sorted(apart))} to the other members. Add one. Two nodes "
            "that both only dial out cannot share an edge."
        )


def _revocation(entry: Any, folder: Path, authority: Path) -> tuple[str, int | None]:
    """From a certificate's file, or its serial number in hex as OpenSSL or peerward prints it."""
    digits = str(entry).strip().lower().removeprefix("0x").replace(":", "").lstrip("0")
    if not isinstance(entry, str):
        raise InputError(f"Put the serial number {entry} in quotes, so that it is read as hex.")
    if re.fullmatch(r"[0-9a-f]{1,40}", digits):
        path = next((authority / certificates.ISSUED).glob(f"*-{digits}.pem"), None)
        if path is None:
            return digits, None
    elif not (path := folder / Path(entry).expanduser()).is_file():
        raise InputError(f"'revoked' lists {brief(entry)}, which is no file and no serial number.")
    certificate = certificates.read_certificate(path)
    issuer, node = (
        certificates.read_certificate(authority / certificates.AUTHORITY),
        certificates.holder(certificate),
    )
    if node is None or not certificates.has_issued(issuer, certificate):
        raise InputError(
            f"'revoked' lists {path}, which is no certificate that this authority gave a node. It "
            f"keeps a copy of each in {authority / certificates.ISSUED}."
        )
    return f"{certificate.serial_number:x}", node
