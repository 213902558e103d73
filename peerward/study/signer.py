"""Signs what a site says to sites that are not its neighbours, and checks what they say."""

import hashlib
from base64 import b64decode, b64encode
from contextlib import suppress
from functools import lru_cache

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from peerward.core.refusal import Refused
from peerward.study.certificates import consortium_of, has_issued, has_signed, holder, signature
from peerward.study.membership import Membership

_SHORT = 12


class Signer:
    """Without a `membership` the run is in plain text. Nothing is signed then, and all is believed.

    Certificates and signatures are DER, in base64. A certificate is far longer than what it signs,
    so once a neighbour has it, its short form is sent in its place.
    """

    def __init__(self, membership: Membership | None = None) -> None:
        self.membership = membership
        self.certificate = ""
        # Only the authority's certificates are kept, so no neighbour can fill this.
        self._by_short_form: dict[str, str] = {}
        if membership:
            self.certificate = _text_of(membership.credentials.own)
            self._by_short_form[short_form(self.certificate)] = self.certificate

    def sign(self, purpose: bytes, data: bytes) -> str:
        if not self.membership:
            return ""
        key = self.membership.credentials.private_key
        return b64encode(signature(key, purpose, data)).decode()

    def in_full(self, shown: str) -> str | None:
        """The certificate that was shown in either form, unless its short form is not known."""
        if not self.membership:
            return ""
        if len(shown) == _SHORT:
            return self._by_short_form.get(shown)
        with suppress(ValueError, x509.InvalidVersion):
            issued = _issued(self.membership.credentials.issuer, shown)
            shown = _text_of(issued)
            self._by_short_form[short_form(shown)] = shown
        return shown

    def has_signed(
        self, site: int, certificate: str, purpose: bytes, data: bytes, signed: str
    ) -> bool:
        if not self.membership:
            return True
        try:
            shown = _issued(self.membership.credentials.issuer, certificate)
            return holder(shown) == site and has_signed(shown, purpose, data, b64decode(signed))
        except (ValueError, x509.InvalidVersion):
            return False

    def is_member(self, site: int, certificate: str) -> bool:
        """For a certificate that `has_signed` has accepted."""
        if not (membership := self.membership):
            return True
        shown = _issued(membership.credentials.issuer, certificate)
        is_listed = not membership.roster or site in membership.roster.members
        ours, theirs = membership.consortium, consortium_of(shown.subject)
        is_foreign = bool(ours and theirs and ours != theirs)
        return is_listed and not is_foreign and shown.serial_number not in membership.revoked


def short_form(certificate: str) -> str:
    digest = hashlib.sha256(certificate.encode()).digest()
    return certificate and b64encode(digest).decode()[:_SHORT]


def _text_of(certificate: x509.Certificate) -> str:
    return b64encode(certificate.public_bytes(Encoding.DER)).decode()


@lru_cache(maxsize=2048)
def _issued(authority: x509.Certificate, certificate: str) -> x509.Certificate:
    shown = x509.load_der_x509_certificate(b64decode(certificate))
    if not has_issued(authority, shown):
        raise ValueError("another authority's certificate")
    return shown


def forged(what: str, site: int) -> Refused:
    return Refused(what, f"a forged {what}, which node {site} did not sign")
