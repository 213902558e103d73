"""A table of a million rows, from its file to a task's samples, beside pyarrow's reading of it."""

import resource
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import pyarrow as pa
from common import Ratio, arguments, report
from pyarrow import csv

from peerward.lab.experiment import load
from peerward.lab.setup import load_workload
from peerward.launch.children import Children

ROWS, REPEATS = 1_000_000, 21


def write(path: Path, count: int, _: Connection) -> None:
    """A patient's number, a date, ten measurements with some empty cells, and three categories."""
    rng = np.random.default_rng(0)
    columns: dict[str, Any] = {"patient_id": rng.integers(count // 4, size=count)}
    columns["seen"] = np.datetime64("2020-01-01") + rng.integers(1500, size=count)
    for at in range(10):
        values = rng.normal(50, 20, count).round(3)
        columns[f"value {at}"] = pa.array(values, mask=rng.random(count) < 0.02 * (at % 2))
    for name, kinds in (("sex", 2), ("ward", 12), ("diagnosis", 150), ("label", 2)):
        columns[name] = np.array([f"{name[0]}{n}x" for n in range(kinds)])[
            rng.integers(kinds, size=count)
        ]
    csv.write_csv(
        pa.table(columns), path, csv.WriteOptions(quoting_style="none", quoting_header="none")
    )


def ours(path: Path) -> object:
    return load_workload(load({"task": {"name": "table", "data": path}}))


def measure(read: Callable[[Path], object], small: Path, path: Path, pipe: Connection) -> None:
    """The seconds and the further memory of one reading, once a small file has warmed it up."""
    read(small)
    before, began = psutil.Process().memory_info().rss, time.perf_counter()
    read(path)
    took = time.perf_counter() - began
    pipe.send((took, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before) / 1e6))


def in_a_process(work: Callable[[Connection], None]) -> Any:
    with Children() as group:
        return group.fork(work).receive()


if __name__ == "__main__":
    out = arguments(__doc__).out
    with tempfile.TemporaryDirectory() as scratch:
        small, tenth, whole = (Path(scratch, f"{n}.csv") for n in (1000, ROWS // 10, ROWS))
        for file in (small, tenth, whole):
            in_a_process(partial(write, file, int(file.stem)))
        cases = (csv.read_csv, whole), (ours, whole), (ours, tenth)
        runs = [
            [in_a_process(partial(measure, read, small, file)) for read, file in cases]
            for _ in range(REPEATS)
        ]
        size = whole.stat().st_size / 1e6
    arrow, large, less = (
        [*map(statistics.median, zip(*each, strict=True))] for each in zip(*runs, strict=True)
    )
    ratios = [
        Ratio("a million rows / pyarrow", large[0], arrow[0], "s", at_most=3),
        Ratio("time, ten times the rows", large[0], less[0], "s", at_most=11),
        Ratio("memory, ten times the rows", large[1], less[1], "MB", at_most=11),
        Ratio("memory / the file", large[1], size, "MB"),
    ]
    report(out, "large_table", ratios)
