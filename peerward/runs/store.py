"""A node's folder: its event log, its checkpoint, and its final model with a description."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from peerward.core import event_log
from peerward.core.buffers import LARGE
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
        self._written: Future[None] | None = None

    def saved(self, device: torch.device) -> dict[str, Any] | None:
        self.await_checkpoint()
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
        self.add_seconds(phase, time.perf_counter() - began)

    def add_seconds(self, phase: str, seconds: float) -> None:
        self._seconds[phase] += seconds

    def take_seconds(self) -> dict[str, float]:
        """The time by phase since the last call."""
        seconds, self._seconds = dict(self._seconds), defaultdict(float)
        return seconds

    def flush(self) -> None:
        pending, self._pending = self._pending, []
        if self._observer:
            self._observer(pending)
        if pending:
            with self.writing():
                event_log.append(self._log, pending)

    def commit(
        self, snapshot: Callable[[], dict[str, Any]], constant: Iterable[Tensor] | None = None
    ) -> None:
        """Writes the log and then the checkpoint: `begin` can cut a log back, but not fill a gap.

        With `constant`, a large checkpoint is written in the background, from copies of all its
        tensors but these. `await_checkpoint` raises if that has failed.
        """
        self.await_checkpoint()
        with self.timing("checkpoint"), self.writing():
            self.flush()
            if not self.checkpoints:
                return
            contents = checkpoint.Contents(snapshot())
            if constant is None or contents.nbytes < LARGE:
                self._write(contents)
                return
            contents.copy_all_but(constant)
            writer = ThreadPoolExecutor(1, "checkpoint")
            self._written = writer.submit(self._write, contents)
            writer.shutdown(wait=False)

    def _write(self, contents: checkpoint.Contents) -> None:
        event_log.make_durable(self._log)
        contents.write(self.folder / CHECKPOINT)
        if self.round:
            # The model of an earlier end must not pass for that of a later round.
            remove(self.folder / MODEL)
            remove(self.folder / PRETRAINED)

    def await_checkpoint(self) -> None:
        if written := self._written:
            with self.timing("checkpoint"), self.writing():
                wait([written])
                self._written = None
                written.result()

    def save_model(self, model: nn.Module) -> None:
        self.await_checkpoint()
        with self.writing():
            checkpoint.save_model(self.folder / MODEL, model)

    def end(self, isolated: str | None = None) -> None:
        self.await_checkpoint()
        self.note(Done(isolated))
        self.flush()

    def interrupt(self, last_round: int) -> None:
        """Leaves the log whole. A signal may have come in the middle of a line or of a round."""
        self.await_checkpoint()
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
