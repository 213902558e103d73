"""The roster: who belongs to a consortium and who talks to whom, signed by its authority."""

import json
from collections import Counter
from datetime import UTC, datetime
from typing import Annotated, Any, Literal, Self

from cryptography import x509
from pydantic import AwareDatetime, Field, model_validator

from peerward.core.addresses import INBOUND, MAX_NEIGHBOURS, NeighbourAddress, NodeId
from peerward.core.errors import InputError, brief
from peerward.core.options import Options, Positive, parse
from peerward.core.refusal import Refused
from peerward.study.certificates import LONGEST_NAME, has_signed, signature
from peerward.study.names import SiteName

FILE = "roster.json"
MAX_BYTES = 1 << 20
_PURPOSE = b"peerward roster 1\n"
Serial = Annotated[str, Field(pattern=r"^[1-9a-f][0-9a-f]{0,39}$")]


class Member(Options):
    address: NeighbourAddress
    weight: Positive | None = None
    # This is its name. A key `name` would be put in lower case.
    site: SiteName | None = None


class Roster(Options):
    """`revoked` maps a serial number to the node that held it, where the authority knew."""

    format: Literal[1] = 1
    consortium: Annotated[str, Field(min_length=1, max_length=LONGEST_NAME)]
    number: Annotated[int, Field(ge=1, lt=1 << 32)]
    expires: AwareDatetime
    members: Annotated[dict[NodeId, Member], Field(min_length=1)]
    edges: list[tuple[NodeId, NodeId]]
    revoked: dict[Serial, NodeId | None] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        for a, b in self.edges:
            if a == b or not {a, b} <= self.members.keys():
                raise ValueError(f"the edge {a}–{b} does not join two members")
            if self.members[a].address == self.members[b].address == INBOUND:
                raise ValueError(
                    f"nodes {a} and {b} both only dial out, so neither can reach the other. "
                    "Remove their edge, or give one an address"
                )
        degrees = Counter(node for edge in self.edges for node in edge)
        if max(degrees.values(), default=0) > MAX_NEIGHBOURS:
            raise ValueError(f"a member has more than {MAX_NEIGHBOURS:,} neighbours")
        if len({member.weight is None for member in self.members.values()}) > 1:
            raise ValueError("some members have a weight and some have none. Give each one")
        return self

    @property
    def has_expired(self) -> bool:
        return self.expires < datetime.now(UTC)

    def neighbours(self, node: int) -> dict[int, str]:
        others = sorted({a + b - node for a, b in self.edges if node in (a, b)})
        return {other: self.members[other].address for other in others}

    def weights(self) -> dict[int, float]:
        return {node: member.weight for node, member in self.members.items() if member.weight}

    def names(self) -> dict[int, str]:
        return {node: member.site for node, member in self.members.items() if member.site}

    def signed(self, key: Any) -> bytes:
        content = self.model_dump(mode="json")
        signed = signature(key, _PURPOSE, canonical_json(content))
        return json.dumps({"roster": content, "signature": signed.hex()}).encode() + b"\n"


def read_signed(file: bytes, authority: x509.Certificate) -> tuple[Roster, bytes]:
    """The roster, and its file with nothing in it but what the signature covers."""
    if len(file) > MAX_BYTES:
        raise Refused("roster", f"an oversized roster, of more than {MAX_BYTES:,} bytes")
    try:
        envelope = json.loads(file)
        content, signed = envelope["roster"], bytes.fromhex(envelope["signature"])
        genuine = has_signed(authority, _PURPOSE, canonical_json(content), signed)
    except (ValueError, TypeError, KeyError, RecursionError):
        raise Refused("roster", "an unsigned or damaged roster") from None
    if not genuine:
        raise Refused("roster", "a forged roster, which this node's authority did not sign")
    if (found := content.get("format")) != 1:
        raise Refused("roster", f"a roster of format {brief(found)}. Upgrade peerward")
    try:
        roster = parse(Roster, content, "roster")
    except InputError as error:
        raise Refused("roster", f"a roster that is not valid: {error}") from None
    return roster, canonical_json({"roster": content, "signature": signed.hex()})


def canonical_json(content: Any) -> bytes:
    """The signature covers this form, so a file still counts after an editor has saved it."""
    return json.dumps(content, sort_keys=True, separators=(",", ":")).encode()
