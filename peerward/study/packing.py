"""Compresses the statuses and scores that go to a neighbour, and unpacks a neighbour's."""

import zlib

from peerward.core.refusal import Refused

MAX_BYTES = 1 << 20


def packed(text: bytes) -> bytes:
    return zlib.compress(text) if text else b""


def unpacked(data: bytes, what: str) -> bytes:
    """`what` is `status` or `score`."""
    try:
        text = zlib.decompressobj().decompress(data, MAX_BYTES + 1)
    except zlib.error:
        raise Refused(what, f"a {what} that is not valid") from None
    if len(text) > MAX_BYTES:
        raise Refused(what, f"an oversized {what}, of more than {MAX_BYTES:,} bytes")
    return text
