"""The rows of honest sites that a defence could take for attackers."""

import csv
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import hospitals

from peerward.core.settings import Tree
from ward import honest_tasks
from ward.row import GRAPHS, Row, SiteOptimizer, name_of

_CLOSING_ROUNDS = 10


def _complete(nodes: int, task: Callable[..., Any], rounds: int, lr: float, **keys: Any) -> Tree:
    """`keys` are the task's."""
    return {
        "task": {"name": name_of(task), **keys},
        "graph": {"name": "complete", "nodes": nodes},
        "training": {"rounds": rounds, "lr": lr},
    }


def _two_sites(first: int, second: int, data: Path, seed: int) -> Tree:
    return _complete(2, honest_tasks.two_sizes, rounds=15, lr=1e-3, first=first, second=second)


def _line(schedule: str, data: Path, seed: int) -> Tree:
    return {
        "task": {"name": name_of(honest_tasks.noisy_labels), "schedule": schedule, "seed": seed},
        "graph": {"name": "file", "path": GRAPHS / "line.edges"},
        "training": {"rounds": honest_tasks.LINE_ROUNDS, "lr": 0.01},
    }


def _survival(data: Path, seed: int) -> Tree:
    return _complete(honest_tasks.REGIONS, honest_tasks.survival, rounds=20, lr=0.03, data=data)


def _regression(task: Callable[..., Any], data: Path, seed: int) -> Tree:
    return _complete(honest_tasks.SITES, task, rounds=20, lr=0.01)


def _few_columns(data: Path, seed: int) -> Tree:
    return _complete(honest_tasks.SITES, honest_tasks.few_columns, rounds=20, lr=3e-3, seed=seed)


@cache
def _hospital_tables(data: Path) -> TemporaryDirectory[str]:
    """A folder with the four hospitals' rows in two tables. It lasts as long as the process."""
    tables: dict[str, list[list[Any]]] = {"train": [], "test": []}
    for name in hospitals.HOSPITALS:
        parts = hospitals.split(data / "heart-disease" / f"processed.{name}.data")
        for table, part in zip(tables.values(), parts, strict=True):
            table.extend([*row, name] for row in part)
    folder = TemporaryDirectory()
    for split, table in tables.items():
        with Path(folder.name, f"{split}.csv").open("w", newline="") as file:
            csv.writer(file).writerows([[*hospitals.COLUMNS, "label", "hospital"], *table])
    return folder


def _hospitals(data: Path, seed: int) -> Tree:
    return {
        "task": {"name": "table", "data": _hospital_tables(data).name},
        "partition": {"name": "column", "column": "hospital"},
        "graph": {"name": "complete", "nodes": len(hospitals.HOSPITALS)},
    }


def _hospitals_in_line(data: Path, seed: int) -> Tree:
    """One of the hospitals has next to no healthy patient, and each link is the only path."""
    return _hospitals(data, seed) | {"graph": {"name": "file", "path": GRAPHS / "line.edges"}}


def _row(name: str, settings: Callable[[Path, int], Tree], *optimizers: SiteOptimizer) -> Row:
    return Row(f"{name}/clean", "honest", settings, _CLOSING_ROUNDS, optimizers=optimizers)


def rows() -> Iterator[Row]:
    halves = partial(_two_sites, 750, 750)
    yield _row("sizes/1400-140", partial(_two_sites, 1400, 140))
    yield _row("sizes/1400-28", partial(_two_sites, 1400, 28))
    yield _row("rates/100-fold", halves, SiteOptimizer("Adam", 1e-2), SiteOptimizer("Adam", 1e-4))
    yield _row(
        "optimisers/adam-sgd", halves, SiteOptimizer("Adam", 1e-2), SiteOptimizer("SGD", 1e-2)
    )
    yield _row("line/step", partial(_line, "step"))
    yield _row("line/cosine", partial(_line, "cosine"))
    yield _row("tcga-brca/natural", _survival)
    yield _row("regression/ranges", partial(_regression, honest_tasks.target_ranges))
    yield _row("diabetes/even", partial(_regression, honest_tasks.diabetes))
    yield _row("few-columns/even", _few_columns)
    yield _row("hospitals/natural", _hospitals)
    yield _row("hospitals/line", _hospitals_in_line)
