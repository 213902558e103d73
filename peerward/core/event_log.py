"""A node's log, of one JSON line an event. Progress, summaries and reports read only this."""

import json
import math
import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from peerward.core.errors import InputError
from peerward.core.events import Done, Event, of_kind
from peerward.core.files import require_format, write_text

FORMAT = 1
LOG = "events.jsonl"


def _line(event: Event) -> str:
    head = {"format": FORMAT, "kind": event.kind, "node": event.node, "round": event.round}
    return json.dumps({**head, "time": round(event.time, 3), **_strict(event.data)}) + "\n"


def _strict(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, dict):
        return {str(key): _strict(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(each) for each in value]
    if isinstance(value, float):
        return float(f"{value:.6g}") if math.isfinite(value) else None
    return value


class Tail:
    """Follows a log. An unfinished last line is left for later, or for good if it is torn."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = 0
        self._last = b""

    def read(self) -> list[Event]:
        if not self._path.exists():
            return []
        with self._path.open("rb") as file:
            file.seek(self._offset - len(self._last))
            if file.read(len(self._last)) != self._last:
                # The log has been rewound since the last read, so it is read from its start.
                self._offset, self._last = file.seek(0), b""
            lines = [line + b"\n" for line in file.read().split(b"\n")[:-1]]
        self._offset += sum(map(len, lines))
        self._last = lines[-1] if lines else self._last
        return [self._parse(line) for line in lines if line.strip()]

    def _parse(self, line: bytes) -> Event:
        try:
            data = json.loads(line)
            require_format(data.pop("format"), FORMAT, self._path)
            place = {key: data.pop(key) for key in ("node", "round", "time")}
            return replace(of_kind(data.pop("kind"), data), **place)
        except InputError:
            raise
        except (ValueError, KeyError, AttributeError, TypeError):
            raise InputError(
                f"{self._path} has a damaged line: {line[:60]!r}. Delete that line."
            ) from None


def read(path: Path) -> list[Event]:
    return Tail(path).read()


def append(path: Path, events: Iterable[Event]) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write("".join(map(_line, events)))


def make_durable(path: Path) -> None:
    with path.open("ab") as file:
        os.fsync(file.fileno())


def rewind(path: Path, rounds_done: int) -> bool:
    """Drops a torn last line, and the results of rounds that no checkpoint holds. Returns whether
    the run had finished with those rounds."""
    logged = read(path)
    kept = (
        event
        for event in logged
        if not isinstance(event, Done) and (event.round <= rounds_done or not event.is_result)
    )
    write_text(path, "".join(map(_line, kept)))
    return any(isinstance(event, Done) and event.round <= rounds_done for event in logged)
