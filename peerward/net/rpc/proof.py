"""How a node shows a caller which certificate it holds.

TLS tells a server its caller's certificate. It tells a gRPC client only that the name was right,
which is also true of a revoked certificate and of another consortium's. So the server signs a
challenge in each call. It leaves out its certificate if the caller has that already.
"""

import hashlib
import secrets
from collections.abc import Collection
from typing import Any

from cryptography import x509
from cryptography.exceptions import InvalidSignature

from peerward.core.errors import brief
from peerward.core.refusal import Refused
from peerward.study.certificates import Credentials, consortium_of, has_signed, holder, signature

_PURPOSE = b"peerward proof 1\n"
_CHALLENGE, _CERTIFICATE, _PROOF = "challenge-bin", "certificate-bin", "proof-bin"
_KNOWN = "known-bin"


def _short(certificate: bytes) -> bytes:
    return hashlib.sha256(certificate).digest()[:8]


async def answer(context: Any, caller: int, own: Credentials) -> None:
    """The caller's id is signed too, so that no member can fetch a proof for another's use."""
    asked = dict(context.invocation_metadata())
    if challenge := asked.get(_CHALLENGE):
        signed = signature(own.private_key, _PURPOSE, b"%d\n%b" % (caller, challenge))
        is_known = asked.get(_KNOWN) == _short(own.certificate)
        shown = [] if is_known else [(_CERTIFICATE, own.certificate)]
        await context.send_initial_metadata([*shown, (_PROOF, signed)])


def foreign(node: int, theirs: str | None, own: int | None, ours: str | None) -> Refused:
    names = (
        f"node {node} belongs to the consortium {brief(theirs)}, and node {own} to {brief(ours)}"
    )
    return Refused("consortium", f"{names}. Check the neighbours' addresses")


class Challenge:
    """For one call to `node`, whose certificate must have none of the `revoked` serial numbers, and
    name no other `consortium` than this one. `known` keeps each node's certificate for the next."""

    def __init__(
        self,
        node: int,
        own: Credentials,
        revoked: Collection[str],
        consortium: str | None,
        known: dict[int, bytes],
    ) -> None:
        self._node, self._own, self._revoked, self._consortium = node, own, revoked, consortium
        self._nonce = secrets.token_bytes(32)
        self._known, self._expected = known, known.get(node, b"")
        self.metadata = [(_CHALLENGE, self._nonce), (_KNOWN, _short(self._expected))]

    async def check(self, call: Any) -> None:
        sent = dict(tuple(await call.initial_metadata() or ()))
        certificate = sent.get(_CERTIFICATE, self._expected)
        try:
            shown = x509.load_pem_x509_certificate(certificate)
            shown.verify_directly_issued_by(self._own.issuer)
            asked = b"%d\n%b" % (holder(self._own.own) or 0, self._nonce)
            proven = holder(shown) == self._node and has_signed(
                shown, _PURPOSE, asked, sent[_PROOF]
            )
        except (KeyError, ValueError, TypeError, InvalidSignature, x509.InvalidVersion):
            proven = False
        if not proven:
            raise Refused("revoked", "it does not show that its certificate is not a revoked one")
        self._known[self._node] = certificate
        if f"{shown.serial_number:x}" in self._revoked:
            raise Refused("revoked", f"its certificate {shown.serial_number:x} is revoked")
        theirs = consortium_of(shown.subject)
        if self._consortium and theirs not in (None, self._consortium):
            raise foreign(self._node, theirs, holder(self._own.own), self._consortium)
