"""A card: what a site sends the organiser in order to join a study."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from pydantic import BaseModel, ConfigDict, Field

from peerward.core.addresses import NeighbourAddress
from peerward.core.errors import InputError
from peerward.core.files import write_text
from peerward.core.options import parse
from peerward.study.certificates import has_signed, request_of, signature
from peerward.study.names import SiteName
from peerward.study.options import RunName
from peerward.study.roster import canonical_json
from peerward.study.signed_file import fingerprint, read_envelope

SUFFIX = ".card"
_PURPOSE = b"peerward card 1\n"


class _Content(BaseModel):
    """`study` is the one study that the card is for, where it names one. `columns` is the summary
    of a table."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    format: Literal[1] = 1
    name: SiteName
    address: NeighbourAddress
    study: RunName = ""
    request: Annotated[str, Field(max_length=8192)]
    columns: dict[str, Any] | None = None


@dataclass(frozen=True)
class Card:
    path: Path
    content: _Content
    public_key: Any
    fingerprint: str


def write_card(path: Path, key: Any, **facts: Any) -> str:
    """Returns its fingerprint."""
    content = parse(_Content, facts | {"request": request_of(key)}).model_dump(mode="json")
    signed = signature(key, _PURPOSE, canonical_json(content))
    write_text(path, json.dumps({"card": content, "signature": signed.hex()}, indent=1) + "\n")
    return fingerprint(content)


def read_card(path: Path) -> Card:
    """The signature shows only that the key's holder wrote the card. That this is the site which it
    names is for people to check, by the fingerprint."""
    envelope = read_envelope(path, "card", "card")
    try:
        content = parse(_Content, envelope["card"])
        request = x509.load_pem_x509_csr(content.request.encode())
        data, signed = canonical_json(envelope["card"]), bytes.fromhex(envelope["signature"])
        is_genuine = request.is_signature_valid and has_signed(request, _PURPOSE, data, signed)
    except (ValueError, UnsupportedAlgorithm, x509.InvalidVersion) as error:
        cause = error if isinstance(error, InputError) else "Its request is damaged."
        raise InputError(
            f"{path} is not a valid card. {cause} Ask the site for it again."
        ) from None
    if not is_genuine:
        raise InputError(f"{path} is forged, or was changed after it was made. Ask for it again.")
    return Card(path, content, request.public_key(), fingerprint(envelope["card"]))
