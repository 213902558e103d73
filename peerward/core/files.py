"""Reading users' text files, and writing files that are whole or absent."""

import fcntl
import json
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from peerward.core.errors import InputError


def read_text(path: Path, limit: int, encoding: str | None = None, setting: str = "") -> str:
    with reading(path, limit, encoding, setting):
        return path.read_text(encoding=encoding or "utf-8-sig")


@contextmanager
def reading(path: Path, limit: int, encoding: str | None, setting: str) -> Iterator[None]:
    """Refuses a text file that is longer than `limit` bytes, or that the block cannot read.
    `setting` is the key with which a user can give another encoding than UTF-8."""
    try:
        if path.stat().st_size > limit:
            raise InputError(f"{path} is larger than the limit of {limit:,} bytes for its kind.")
        if encoding:
            try:
                "".encode(encoding)
            except LookupError:
                raise InputError(f"{setting} is {encoding!r}, which is no text encoding.") from None
        yield
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeError:
        other = f", or set {setting}, such as cp1252 or utf-16" if setting else ""
        problem = f"{path} is not {encoding or 'UTF-8'} text"
        raise InputError(f"{problem}. Save it as UTF-8{other}.") from None


@contextmanager
def atomically(path: Path, keep: Path | None = None) -> Iterator[Path]:
    """Yields a path to write. It replaces `path` only once it is whole and on the disk, and the
    file that it replaces moves to `keep`."""
    partial = path.with_name(path.name + ".partial")
    try:
        yield partial
        with partial.open("rb") as file:
            os.fsync(file.fileno())
            if hasattr(os, "posix_fadvise"):
                # Checkpoints are large and seldom read, so they would only fill the page cache.
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        if keep and path.exists():
            path.replace(keep)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def whole_folder(path: Path) -> Iterator[Path]:
    """Yields an empty folder to fill. It takes the place of `path` only once it is whole."""
    partial, replaced = (path.with_name(f"{path.name}{end}.partial") for end in ("", ".old"))
    try:
        partial.mkdir()
        yield partial
        if path.exists():
            path.rename(replaced)
        partial.rename(path)
    finally:
        remove(partial)
        remove(replaced)


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def remove_unfinished_writes(folder: Path) -> None:
    """Those of a process that was killed. safetensors writes through a hidden file of its own."""
    for path in (*folder.glob("*.partial"), *folder.glob(".tmp??????")):
        remove(path)


def write_text(path: Path, text: str) -> None:
    with atomically(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, allow_nan=False) + "\n")


def make_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make the folder {path}: {error.strerror}.") from None


def require_empty(path: Path, advice: str = "Choose another folder with --out.") -> None:
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise InputError(f"{path} already exists and is never overwritten. {advice}")


@contextmanager
def locked(folder: Path, patience: float = 0.0) -> Iterator[None]:
    """Makes a folder if it is new, and holds it against a second process until this one ends."""
    make_folder(folder)
    ends, handle = time.monotonic() + patience, os.open(folder, os.O_RDONLY)
    try:
        while not _try_lock(handle):
            if time.monotonic() >= ends:
                raise InputError(f"Another peerward is running in {folder}. Stop it first.")
            time.sleep(0.1)
        yield
    finally:
        # Closing would not be enough while a forked data loader still shares the handle.
        fcntl.flock(handle, fcntl.LOCK_UN)
        os.close(handle)


def _try_lock(handle: int) -> bool:
    try:
        fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def require_format(found: object, supported: int, path: Path) -> None:
    if found != supported:
        raise InputError(
            f"{path} has format {found!r}, and this peerward reads format {supported}. "
            "Upgrade peerward if a newer one wrote it."
        )
