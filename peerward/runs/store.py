"""A node's folder: its event log, its checkpoint, and its final model with a description."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from peerward.core import event_log
from peerward.core.errors import RunError
from peerward.core.events import Done, Event, PrivacySpent, Stopped
from peerward.core.files import remove, remove_unfinished_writes, write_json
from peerward.runs import checkpoint
from peerward.runs.stored import CHECKPOINT, DESCRIPTION, FORMAT, MODEL, PRETRAINED

Observer = Callable[[list[Event]], None]


class Store:
    """Events are gathered by `note`, and reach the log and the observer at the next `flush`."""

    def __init__(
        self, folder: Path, node: int, checkpoints: bool = True, observer: Observer | None = None
    ) -> None:
        self.folder = folder
        self.checkpoints = checkpoints
        # Events are noted under this round.
        self.round = 0
        self.had_finished = False
        # This is the privacy that was last noted as spent.
        self.epsilon: float | None = None
        self._node, self._observer = node, observer
        self._log = folder / event_log.LOG
        self._pending: list[Event] = []
        self._seconds: dict[str, float] = defaultdict(float)

    def saved(self, device: torch.device) -> dict[str, Any] | None:
        return checkpoint.latest(self.folder, device)

    def begin(self, last_round: int, description: Mapping[str, Any]) -> None:
        """Cuts the log back to the last round that a checkpoint holds."""
        self.round = last_round
        with self.writing():
            self.folder.mkdir(parents=True, exist_ok=True)
            remove_unfinished_writes(self.folder)
            write_json(self.folder / DESCRIPTION, {"format": FORMAT, **description})
            if self._log.exists():
                self.had_finished = event_log.rewind(self._log, last_round)

    def note(self, event: Event) -> None:
        if isinstance(event, PrivacySpent):
            self.epsilon = event.epsilon
        self._pending.append(replace(event, node=self._node, round=self.round, time=time.time()))

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._seconds[phase] += time.perf_counter() - began

    def take_seconds(self) -> dict[str, float]:
        """The time by phase since the last call."""
        seconds, self._seconds = dict(self._seconds), defaultdict(float)
        return seconds

    def flush(self, durable: bool = False) -> None:
        pending, self._pending = self._pending, []
        if self._observer:
            self._observer(pending)
        if pending:
            with self.writing():
                event_log.append(self._log, pending, durable)

    def commit(self, snapshot: Callable[[], dict[str, Any]]) -> None:
        """The log comes first: `begin` can cut it back to a checkpoint, but cannot fill a gap."""
        with self.timing("checkpoint"), self.writing():
            self.flush(durable=self.checkpoints)
            if self.checkpoints:
                checkpoint.save(self.folder / CHECKPOINT, snapshot())

    def save_model(self, model: nn.Module) -> None:
        with self.writing():
            checkpoint.save_model(self.folder / MODEL, model)

    def discard_model(self) -> None:
        """Once a checkpoint holds a later round, the model of an earlier end must not pass for
        it."""
        if self.checkpoints:
            with self.writing():
                remove(self.folder / MODEL)
                remove(self.folder / PRETRAINED)

    def end(self, isolated: str | None = None) -> None:
        self.note(Done(isolated))
        self.flush()

    def interrupt(self, last_round: int) -> None:
        """Leaves the log whole. A signal may have come in the middle of a line or of a round."""
        with self.writing():
            event_log.rewind(self._log, last_round)
            event_log.append(self._log, [Stopped(node=self._node, round=last_round)])

    @contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise disk_error(self.folder, error) from None


def disk_error(folder: Path, error: OSError) -> RunError:
    return RunError(
        f"Cannot write in {folder}: {error.strerror or error}. Finished rounds are safe. "
        "Free some space, and run the script again, or the command with --resume."
    )
