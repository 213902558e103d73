"""A status with its site's signature, which another site can pass on but not change."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field, ValidationError

from peerward.core.refusal import Refused
from peerward.study.signer import Signer, forged, short_form
from peerward.study.status import MAX_BYTES, Sent, Status

_PURPOSE = b"peerward status 1\n"


class _Envelope(Sent):
    status: str
    certificate: Annotated[str, Field(max_length=4096)]
    signature: Annotated[str, Field(max_length=1024)]


@dataclass(frozen=True)
class SignedStatus:
    """`text` is the status as it was signed."""

    status: Status
    text: str
    certificate: str
    signature: str

    def line(self, is_short: bool = False) -> bytes:
        shown = short_form(self.certificate) if is_short else self.certificate
        envelope = _Envelope(status=self.text, certificate=shown, signature=self.signature)
        return envelope.model_dump_json().encode()

    def verify(self, signer: Signer) -> None:
        site, text = self.status.site, self.text.encode()
        if not signer.has_signed(site, self.certificate, _PURPOSE, text, self.signature):
            raise forged("status", site)


def sign_status(status: Status, signer: Signer) -> SignedStatus:
    text = status.model_dump_json(exclude_defaults=True)
    return SignedStatus(status, text, signer.certificate, signer.sign(_PURPOSE, text.encode()))


def read_status(line: bytes, signer: Signer) -> SignedStatus | None:
    """It is not yet verified. None if it names a certificate that this site has not been shown."""
    _check_size(line)
    try:
        envelope = _Envelope.model_validate_json(line)
        status = Status.model_validate_json(envelope.status)
    except ValidationError:
        raise Refused("status", "a status that is not valid") from None
    certificate = signer.in_full(envelope.certificate)
    if certificate is None:
        return None
    signed = SignedStatus(status, envelope.status, certificate, envelope.signature)
    # It may be passed on with its whole certificate, and the next site must take that too.
    _check_size(signed.line())
    return signed


def _check_size(line: bytes) -> None:
    if len(line) > MAX_BYTES:
        raise Refused("status", f"an oversized status, of more than {MAX_BYTES:,} bytes")
