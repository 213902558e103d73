"""A sweep file: one experiment, a grid of changes to it, and seeds."""

import itertools
import json
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import Field

from peerward.core.errors import InputError, unknown
from peerward.core.options import Options, parse
from peerward.core.seeds import derive
from peerward.core.settings import Tree, key_of, merged, read_yaml, tidy_keys
from peerward.lab.experiment import Experiment, from_tree, read_tree

MAX_CELLS = 10_000


class _File(Options):
    base: Path | dict[str, Any]
    set: dict[str, Any] = Field(default_factory=dict)
    grid: dict[str, list[Any] | dict[Any, dict[str, Any] | None]] = Field(default_factory=dict)
    skip: list[dict[str, Any]] = Field(default_factory=list)
    seeds: list[int] | None = Field(default=None, min_length=1)


@dataclass(frozen=True, eq=False)
class Cell:
    labels: dict[str, str]
    experiment: Experiment

    @property
    def key(self) -> str:
        """Equal for equal experiments, so that sweeps into one folder share their cells."""
        settings = self.experiment.model_dump(mode="json", exclude_defaults=True)
        return f"{derive(json.dumps(settings, sort_keys=True)):016x}"[-10:]

    @property
    def name(self) -> str:
        words = "_".join([*self.labels.values(), f"seed{self.experiment.seed}"])
        return f"{re.sub(r'[^A-Za-z0-9._]+', '-', words).strip('.-')[:100]}-{self.key}"


def _label(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def load_sweep(path: Path, changes: Tree, only: Tree) -> list[Cell]:
    """Every cell is checked here, before any runs. `only` keeps those with these labels."""
    file, folder = parse(_File, tidy_keys(read_yaml(path))), path.parent
    base = (
        read_tree(folder / file.base)
        if isinstance(file.base, Path)
        else merged({}, file.base, folder)
    )
    base = merged(base, file.set, folder)
    # An axis is a key with its values, or any name with labelled groups of changes.
    axes = {
        key_of(axis): {_label(value): {axis: value} for value in values}
        if isinstance(values, list)
        else {_label(label): group or {} for label, group in values.items()}
        for axis, values in file.grid.items()
    }
    seeds: list[int | None] = [*dict.fromkeys(file.seeds)] if file.seeds else [None]
    if file.seeds and "seed" in axes:
        raise InputError(f"{path} has both 'seeds' and a 'seed' axis. Keep 'seeds'.")
    if math.prod(map(len, axes.values())) * len(seeds) > MAX_CELLS:
        raise InputError(f"{path} has more than {MAX_CELLS:,} cells. Split it.")
    choices = axes | ({"seed": dict.fromkeys(map(str, seeds))} if file.seeds else {})
    skips, wanted = [_selection(skip, choices) for skip in file.skip], _selection(only, choices)
    cells = []
    for seed, *row in itertools.product(seeds, *axes.values()):
        labels = dict(zip(axes, map(str, row), strict=True))
        chosen = {"seed": str(seed)} | labels
        if any(_matches(chosen, skip) for skip in skips) or not _matches(chosen, wanted):
            continue
        tree = base if seed is None else {**base, "seed": seed}
        for axis, label in labels.items():
            tree = merged(tree, axes[axis][label], folder)
        try:
            cells.append(Cell(labels, from_tree(merged(tree, changes, Path.cwd()))))
        except InputError as error:
            raise InputError(f"In the cell {labels}: {error}") from None
    if not cells:
        raise InputError(f"{path} has no cell to run. Check its grid and skips, and --only.")
    return cells


def _selection(raw: Tree, axes: dict[str, dict[str, Any]]) -> dict[str, list[str]]:
    chosen = {}
    for axis, values in tidy_keys(raw).items():
        if axis not in axes:
            raise unknown("axis", axis, axes)
        chosen[axis] = [
            _label(value) for value in (values if isinstance(values, list) else [values])
        ]
        for label in chosen[axis]:
            if label not in axes[axis]:
                raise unknown(f"value of {axis}:", label, axes[axis])
    return chosen


def _matches(labels: dict[str, str], selection: dict[str, list[str]]) -> bool:
    return all(labels[axis] in values for axis, values in selection.items())
