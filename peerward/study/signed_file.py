"""What a card and a study file have in common: JSON under one key, with a signature."""

import hashlib
import json
from pathlib import Path
from typing import Any

from peerward.core.errors import InputError
from peerward.core.files import read_text, require_format
from peerward.study.roster import canonical_json

FORMAT = 1
# A table's columns take most of either file.
MAX_BYTES = 16 << 20


def read_envelope(path: Path, kind: str, writer: str) -> dict[str, Any]:
    """The file's JSON. It has a dict under `kind`, and hex under `signature`."""
    text = read_text(path, MAX_BYTES)
    try:
        envelope = json.loads(text)
        bytes.fromhex(envelope["signature"])
        found = envelope[kind]["format"]
    except (ValueError, TypeError, KeyError, RecursionError):
        raise InputError(
            f"{path} is not a {kind} file, or is damaged. `peerward {writer}` writes one."
        ) from None
    require_format(found, FORMAT, path)
    return envelope


def fingerprint(content: Any) -> str:
    """For people to read to each other. It has 96 bits of the content's SHA-256."""
    digits = hashlib.sha256(canonical_json(content)).hexdigest()
    return "-".join(digits[at : at + 4] for at in range(0, 24, 4))
