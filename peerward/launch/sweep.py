"""Runs a sweep's cells side by side, each in a run folder of its own."""

import os
import re
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from peerward.core.errors import InputError, RunError, brief
from peerward.core.files import locked, make_folder, require_empty, write_json
from peerward.core.machine import cores
from peerward.lab.experiment import load
from peerward.lab.folder import check_graph
from peerward.lab.plan import make_plan
from peerward.lab.reading import data_lines
from peerward.lab.setup import load_workload, reading_for
from peerward.lab.sweep import Cell
from peerward.launch.children import Child, Children
from peerward.launch.run import run_experiment
from peerward.launch.sweep_progress import SweepProgress
from peerward.runs.earlier import data_in
from peerward.runs.notices import figures, in_words, percent
from peerward.runs.report.page import write_report
from peerward.runs.report.sweep import CELLS, INDEX, write_tables
from peerward.runs.stored import CONFIG, FORMAT, SUMMARY, read_json
from peerward.tasks.base import Workload


def run_sweep(cells: list[Cell], out: Path, jobs: int | None, say: Callable[[str], None]) -> None:
    """Raises, once every cell has had its turn, if any failed."""
    _prepare(out)
    with locked(out):
        _run_cells(cells, out, jobs, say, is_whole=True)


def run_part(
    cells: list[Cell], part: str, out: Path, jobs: int | None, say: Callable[[str], None]
) -> None:
    """Runs part `K/N` of the cells. The parts may run at once, so none writes the tables."""
    match = re.fullmatch(r"\s*(\d{1,6})\s*/\s*(\d{1,6})\s*", part)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise InputError(f"--part is {brief(part)}. Write K/N with K from 1 to N, such as 2/8.")
    unique = list({cell.key: cell for cell in cells}.values())
    _prepare(out)
    _run_cells(unique[int(match[1]) - 1 :: int(match[2])], out, jobs, say, is_whole=False)
    say("Once all parts have ended, the same command without --part writes the tables.")


def _prepare(out: Path) -> None:
    # Another part may make the folder of cells at any moment, so that is looked for last.
    if (out.is_file() or any(out.glob("*"))) and not (out / CELLS).is_dir():
        require_empty(out)
    make_folder(out / CELLS)


def _run_cells(
    cells: list[Cell], out: Path, jobs: int | None, say: Callable[[str], None], is_whole: bool
) -> None:
    homes = {cell.key: _home(out, cell) for cell in cells}
    unique = {cell.key: cell for cell in cells}.values()
    for cell in unique:
        if cell.experiment.graph.path and homes[cell.key].exists():
            check_graph(homes[cell.key], make_plan(cell.experiment).neighbours)
    loader, due = _Loader(say), deque[Cell]()
    took: dict[Cell, float] = {}
    for cell in unique:
        if summary := _finished(homes[cell.key]):
            took[cell] = summary["seconds"]
            loader.require_same_data(cell, homes[cell.key])
        else:
            due.append(cell)
    say(f"{len(cells)} cells, {len(due)} to run")
    # Each cell's report needs this, and would take a second to import it after the fork.
    import scipy.stats  # noqa: F401

    errors: dict[str, str] = {}
    gpus = torch.cuda.device_count()
    simulated = all(cell.experiment.transport == "memory" for cell in due)
    slots = list(range(jobs or ((gpus or cores()) if simulated else 1)))
    running: dict[int, tuple[Cell, Child]] = {}
    progress = SweepProgress(list(due), took, len(slots))
    if due and took:
        say(progress.words(time.monotonic()))

    def settle(cell: Cell, error: str | None) -> None:
        progress.end(cell, time.monotonic(), has_finished=not error)
        how_far = f"[{progress.words(time.monotonic())}]"
        if error:
            errors[cell.key] = error
            say(f"{cell.name}: failed: {error} {how_far}")
            return
        summary = _finished(homes[cell.key]) or {}
        shown = figures(summary) | {"attack success": percent(summary["attack_success"])}
        say(f"{cell.name}: {in_words(shown, ', ')} {how_far}")

    def conclude() -> None:
        """It also runs after an interruption, so that the finished cells can be read."""
        unfinished = (cell.key for cell in unique if not _finished(homes[cell.key]))
        _write_index(out, cells, homes, dict.fromkeys(unfinished, "it has not finished") | errors)
        say(write_tables(out))
        say(f"report: {write_report(out)}")

    with ExitStack() as stack:
        if is_whole:
            stack.callback(conclude)
        group = stack.enter_context(Children())
        while due or running:
            for slot, (cell, child) in list(running.items()):
                if child.ended():
                    del running[slot]
                    whole = _finished(homes[cell.key])
                    settle(
                        cell, child.error or (None if whole else "it was stopped, or lost nodes")
                    )
            while due and (free := [slot for slot in slots if slot not in running]):
                cell = due.popleft()
                progress.begin(cell, time.monotonic())
                try:
                    make_plan(cell.experiment).require_met()
                    workload = loader.load(cell, homes[cell.key])
                except Exception as error:  # A user's own task may raise anything.
                    settle(cell, str(error) if isinstance(error, InputError) else repr(error))
                    continue
                gpu = free[0] % gpus if gpus and len(slots) > 1 else None
                work = partial(_run_cell, cell, homes[cell.key], workload, gpu)
                running[free[0]] = cell, group.fork(work)
            time.sleep(0.1)
    if errors:
        raise RunError(
            f"{len(errors)} of {len(cells)} cells failed. Run again to retry only those."
        )


class _Loader:
    """Keeps the last data set, which the next cell usually shares."""

    def __init__(self, say: Callable[[str], None]) -> None:
        self._say, self._said = say, set[str]()
        self._last: tuple[str, Workload] | None = None
        self._checksums: dict[str, str | None] = {}

    def require_same_data(self, cell: Cell, home: Path) -> None:
        """A finished cell is skipped, so its figures would pass for those of the new data."""
        if not (stored := (data_in(home) or {}).get("checksum")):
            return
        if (key := _data_key(cell, home)) not in self._checksums:
            self._checksums[key] = None
            # A sweep's tables can still be written where its data is no longer to be had.
            with suppress(InputError):
                self._checksums[key] = self.load(cell, home).contents.checksum()
        if self._checksums[key] not in (None, stored):
            raise InputError(
                f"The cell in {home} has finished on other data. Use a new folder for a sweep on "
                "the new data."
            )

    def load(self, cell: Cell, home: Path) -> Workload:
        key = _data_key(cell, home)
        if self._last is None or self._last[0] != key:
            self._last = key, load_workload(cell.experiment, home)
            if (text := "\n".join(data_lines(self._last[1]))) not in self._said:
                self._said.add(text)
                self._say(text)
        return self._last[1]


def _data_key(cell: Cell, home: Path) -> str:
    """Cells with the same key read the same data."""
    return repr((cell.experiment.task, reading_for(cell.experiment, home)))


def _home(out: Path, cell: Cell) -> Path:
    if found := next((out / CELLS).glob(f"*-{cell.key}"), None):
        return found
    # A folder of an earlier release has another key if its sweep set a key that has since gone.
    namesakes = sorted((out / CELLS).glob(cell.name.removesuffix(cell.key) + "?" * len(cell.key)))
    return next((home for home in namesakes if _holds(home, cell)), out / CELLS / cell.name)


def _holds(home: Path, cell: Cell) -> bool:
    try:
        stored = load(home / CONFIG)
    except InputError:
        return False
    # Reading a file adds its own folder to the imports.
    stored = stored.model_copy(update={"imports": cell.experiment.imports})
    return Cell(cell.labels, stored).key == cell.key


def _finished(home: Path) -> dict[str, Any] | None:
    if not (home / SUMMARY).exists():
        return None
    summary = read_json(home / SUMMARY)
    return None if summary["fallen"] or summary.get("isolated") else summary


def _run_cell(cell: Cell, home: Path, workload: Workload, gpu: int | None, _: Connection) -> None:
    if gpu is not None and cell.experiment.device in ("auto", "cuda"):
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        os.environ["CUDA_VISIBLE_DEVICES"] = visible.split(",")[gpu] if visible else str(gpu)
    run_experiment(cell.experiment, home, resume=True, quiet=True, workload=workload)


def _write_index(
    out: Path, cells: list[Cell], homes: dict[str, Path], errors: dict[str, str]
) -> None:
    entries = [
        {
            "labels": cell.labels,
            "seed": cell.experiment.seed,
            "folder": str(homes[cell.key].relative_to(out)),
            "error": errors.get(cell.key),
        }
        for cell in cells
    ]
    write_json(out / INDEX, {"format": FORMAT, "cells": entries})
