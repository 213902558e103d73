"""Independent random streams, each named by a seed and a path such as (node, round, purpose)."""

import hashlib


def derive(seed: int | str, *path: int | str) -> int:
    """A 63-bit seed that depends on every argument and reveals none of them."""
    digest = hashlib.blake2b(repr((seed, *path)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1
