"""What a node did, one JSON line an event. Progress, summaries and reports read only these."""

import json
import math
import os
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from peerward.core.errors import InputError
from peerward.core.files import require_format, write_text

FORMAT = 1
LOG = "events.jsonl"
# These are the outcome of a round, so a resumed node drops them for the round that it runs again.
_RESULTS = frozenset({"round", "score", "trigger", "unusual", "warning", "missing"})


@dataclass(frozen=True)
class Event:
    kind: str
    node: int
    round: int
    data: dict[str, Any] = field(default_factory=dict)
    time: float = field(default_factory=time.time)

    def line(self) -> str:
        head = {"format": FORMAT, "kind": self.kind, "node": self.node, "round": self.round}
        return json.dumps({**head, "time": round(self.time, 3), **_strict(self.data)}) + "\n"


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
            return Event(
                data.pop("kind"), data.pop("node"), data.pop("round"), data, data.pop("time")
            )
        except (json.JSONDecodeError, UnicodeDecodeError, KeyError, AttributeError, TypeError):
            raise InputError(
                f"{self._path} has a damaged line: {line[:60]!r}. Delete that line."
            ) from None


def read(path: Path) -> list[Event]:
    return Tail(path).read()


def append(path: Path, events: Iterable[Event], durable: bool = False) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write("".join(event.line() for event in events))
        if durable:
            file.flush()
            os.fsync(file.fileno())


def rewind(path: Path, rounds_done: int) -> bool:
    """Drops a torn last line, and the results of rounds that no checkpoint holds. Returns whether
    the run had finished with those rounds."""
    logged = read(path)
    kept = (
        event
        for event in logged
        if event.kind != "done" and (event.round <= rounds_done or event.kind not in _RESULTS)
    )
    write_text(path, "".join(event.line() for event in kept))
    return any(event.kind == "done" and event.round <= rounds_done for event in logged)
