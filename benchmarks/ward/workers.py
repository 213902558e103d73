"""Runs cells, each on one thread, and stores each result as soon as it is known."""

import multiprocessing
import shutil
import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from peerward.core.errors import InputError
from peerward.core.machine import keep_freed_memory
from ward.cells import POOLED, Cell
from ward.measures import time_phases_by_processor
from ward.recordings import FINISHED
from ward.scripts import run_scripts
from ward.simulation import simulate, train_pooled


def prepare_process() -> None:
    torch.set_num_threads(1)
    keep_freed_memory()
    time_phases_by_processor()


def run_cell(cell: Cell, record: bool) -> None:
    began = time.process_time()
    cell.forget()
    recording = cell.recording if record and cell.is_reference else None
    if recording and recording.exists():
        shutil.rmtree(recording)
    setup = cell.setup()
    with TemporaryDirectory() as scratch:
        if cell.column.defence["name"] == POOLED:
            result = train_pooled(setup)
        elif cell.row.optimizers:
            result = run_scripts(cell, setup, Path(scratch), recording)
        else:
            result = simulate(setup, Path(scratch), recording)
    if recording:
        (recording / FINISHED).touch()
    result.seconds = round(time.process_time() - began, 1)
    cell.store(result)


def _failure_of(cell: Cell, record: bool) -> str | None:
    """Runs the cell, and says why it failed, if it did. One failure must not end a long run."""
    try:
        run_cell(cell, record)
    except (InputError, FileNotFoundError) as error:
        return str(error)
    except Exception:
        return traceback.format_exc()
    return None


def run_cells(cells: Sequence[Cell], workers: int, record: bool) -> list[Cell]:
    """Returns the cells that failed."""
    failed = []
    for done, (cell, failure) in enumerate(_outcomes(cells, workers, record), 1):
        result = cell.stored()
        outcome = f"{result.seconds:.0f} s" if result else f"failed: {failure}"
        print(f"[{done}/{len(cells)}] {cell.name}: {outcome}", file=sys.stderr, flush=True)
        if failure:
            failed.append(cell)
    return failed


def _outcomes(
    cells: Sequence[Cell], workers: int, record: bool
) -> Iterator[tuple[Cell, str | None]]:
    if workers == 1:
        prepare_process()
        for cell in cells:
            yield cell, _failure_of(cell, record)
        return
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), prepare_process)
    try:
        started = {pool.submit(_failure_of, cell, record): cell for cell in cells}
        for future in as_completed(started):
            yield started[future], future.result()
    finally:
        pool.shutdown(cancel_futures=True)
