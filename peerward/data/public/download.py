"""Downloads one file, and refuses it unless it is whole and has its checksum."""

import hashlib
import urllib.request
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from typing import Literal

from rich.progress import Progress

from peerward.core.errors import RunError

MAX_BYTES = 1 << 30
_PATIENCE, _BYTES_AT_ONCE = 60, 1 << 16


@dataclass(frozen=True)
class Published:
    """A file at its public home. The algorithm `git` is the id that Git gives a file's content."""

    address: str
    algorithm: Literal["md5", "sha256", "git"]
    checksum: str

    @property
    def name(self) -> str:
        return self.address.rpartition("/")[2]


def download(file: Published, address: str, path: Path, progress: Progress) -> None:
    try:
        _copy(address, path, progress)
    except (OSError, HTTPException, ValueError) as error:
        raise RunError(
            f"Could not download {address}: {error}. Try again, or give a copy of the data in "
            "task.data."
        ) from None
    if (found := _checksum(path, file.algorithm)) != file.checksum:
        raise RunError(
            f"{address} has been cut or changed: its {file.algorithm} checksum is {found}, and not "
            f"{file.checksum}. Try again, or give a copy of the data in task.data."
        )


def _copy(address: str, path: Path, progress: Progress) -> None:
    with urllib.request.urlopen(address, timeout=_PATIENCE) as source, path.open("wb") as target:
        size = int(source.headers.get("Content-Length", 0))
        bar = progress.add_task(path.name, total=size or None)
        while part := source.read(_BYTES_AT_ONCE):
            target.write(part)
            progress.advance(bar, len(part))
            if max(size, target.tell()) > MAX_BYTES:
                raise ValueError(f"it is past the limit of {MAX_BYTES:,} bytes")
        if target.tell() < size:
            raise ValueError(f"it was cut off after {target.tell():,} of {size:,} bytes")


def _checksum(path: Path, algorithm: str) -> str:
    digest = hashlib.new(algorithm.replace("git", "sha1"), usedforsecurity=False)
    if algorithm == "git":
        digest.update(b"blob %d\0" % path.stat().st_size)
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: digest).hexdigest()
