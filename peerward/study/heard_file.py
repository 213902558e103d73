"""The file in which a node keeps what it has heard of the whole study."""

import time
from pathlib import Path
from typing import Literal

from pydantic import Field, ValidationError

from peerward.core.errors import InputError
from peerward.core.files import read_text, write_text
from peerward.study.board import SILENT_SECONDS
from peerward.study.status import Sent, Status

FILE = "statuses.json"
_MAX_BYTES = 128 << 20


class Entry(Sent):
    """`signed` is the status as it is passed on, and `at` is when it came."""

    status: Status
    at: float
    signed: str


class HeardFile(Sent):
    """`finished` has the incarnations of the neighbours that have finished. `down` are the
    sites that did not answer at the time `written`."""

    format: Literal[1] = 1
    written: float
    title: str = ""
    own: Status
    others: list[Entry] = Field(default_factory=list)
    members: list[int] = Field(default_factory=list)
    names: dict[int, str] = Field(default_factory=dict)
    finished: dict[int, int] = Field(default_factory=dict)
    down: list[int] = Field(default_factory=list)

    @property
    def is_running(self) -> bool:
        return not self.own.has_left and time.time() - self.written < SILENT_SECONDS

    def write(self, home: Path) -> None:
        write_text(home / FILE, self.model_dump_json())


def read_heard(home: Path) -> HeardFile | None:
    """That in a node's folder, if it has one."""
    if not (path := home / FILE).exists():
        return None
    try:
        return HeardFile.model_validate_json(read_text(path, _MAX_BYTES))
    except ValidationError:
        raise InputError(f"{path} is damaged, or from a newer peerward. Delete it.") from None
