"""Where `peerward data` keeps the public sets."""

import os
from pathlib import Path

# A task of one of these names reads that set, unless `task.data` names another copy.
NAMES = ("gtsrb", "cifar10", "cifar100", "femnist", "pubmed", "dolly")


def cached(name: str) -> Path:
    """The folder of a set, which need not exist yet."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "peerward")
    return Path(os.environ.get("PEERWARD_DATA") or usual, name).expanduser().resolve()
