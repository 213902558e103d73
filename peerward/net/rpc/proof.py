"""How a node shows a caller which certificate it holds.

TLS tells a server its caller's certificate. It tells a gRPC client only that the name was right,
which is also true of a revoked certificate and of another consortium's. So the server signs a
challenge in each call.
"""

import secrets
from collections.abc import Collection
from typing import Any

from cryptography import x509
from cryptography.exceptions import InvalidSignature

from peerward.core.errors import brief
from peerward.net.certificates import Credentials, consortium_of, has_signed, holder, signature
from peerward.net.refusal import Refused

_PURPOSE = b"peerward proof 1\n"
_CHALLENGE, _CERTIFICATE, _PROOF = "challenge-bin", "certificate-bin", "proof-bin"


async def answer(context: Any, caller: int, own: Credentials) -> None:
    """The caller's id is signed too, so that no member can fetch a proof for another's use."""
    if challenge := dict(context.invocation_metadata()).get(_CHALLENGE):
        signed = signature(own.private_key, _PURPOSE, b"%d\n%b" % (caller, challenge))
        await context.send_initial_metadata([(_CERTIFICATE, own.certificate), (_PROOF, signed)])


def foreign(node: int, theirs: str | None, own: int | None, ours: str | None) -> Refused:
    names = (
        f"node {node} belongs to the consortium {brief(theirs)}, and node {own} to {brief(ours)}"
    )
    return Refused("consortium", f"{names}. Check the neighbours' addresses")


class Challenge:
    """For one call to `node`, whose certificate must have none of the `revoked` serial numbers, and
    name no other `consortium` than this one."""

    def __init__(
        self, node: int, own: Credentials, revoked: Collection[str], consortium: str | None
    ) -> None:
        self._node, self._own, self._revoked, self._consortium = node, own, revoked, consortium
        self._nonce = secrets.token_bytes(32)
        self.metadata = [(_CHALLENGE, self._nonce)]

    async def check(self, call: Any) -> None:
        sent = dict(tuple(await call.initial_metadata() or ()))
        try:
            shown = x509.load_pem_x509_certificate(sent[_CERTIFICATE])
            shown.verify_directly_issued_by(self._own.issuer)
            asked = b"%d\n%b" % (holder(self._own.own) or 0, self._nonce)
            proven = holder(shown) == self._node and has_signed(
                shown, _PURPOSE, asked, sent[_PROOF]
            )
        except (KeyError, ValueError, TypeError, InvalidSignature, x509.InvalidVersion):
            proven = False
        if not proven:
            raise Refused("revoked", "it does not show that its certificate is not a revoked one")
        if f"{shown.serial_number:x}" in self._revoked:
            raise Refused("revoked", f"its certificate {shown.serial_number:x} is revoked")
        theirs = consortium_of(shown.subject)
        if self._consortium and theirs not in (None, self._consortium):
            raise foreign(self._node, theirs, holder(self._own.own), self._consortium)
