"""A cell is one row under one rule at one seed. This has its experiment and its stored result."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from peerward.core.files import write_json
from peerward.lab.experiment import Experiment, load
from peerward.lab.setup import Setup, load_workload
from peerward.tasks.base import Workload
from ward.row import Row

POOLED = "pooled"
# The scorer is tried on this many rows before a run. Results are on the whole test set.
_TRIAL_ROWS = 16
_last_workload: dict[str, Workload] = {}


@dataclass(frozen=True)
class Column:
    """A rule as the table heads it, with the `defence` section of its experiments."""

    label: str
    defence: dict[str, Any]

    def applies_to(self, row: Row) -> bool:
        if self.defence["name"] == POOLED:
            return row.has_pooled_reference
        return row.is_attacked or self.defence["name"] != "oracle"


@dataclass
class Result:
    """Scores are in percent, one for each honest site. Refusals are [refused, received].

    `audit_epochs` is the processor time of a round's audit over that of an epoch of training.
    `distance` is the largest between two sites after the closing rounds, over a model's length.
    """

    utility: list[float]
    attack_success: list[float] = field(default_factory=list)
    honest_states: list[int] = field(default_factory=lambda: [0, 0])
    hostile_states: list[int] = field(default_factory=lambda: [0, 0])
    audit_epochs: float | None = None
    closed_utility: list[float] = field(default_factory=list)
    distance: float | None = None
    seconds: float = 0.0


@dataclass(frozen=True, eq=False)
class Cell:
    """`rounds` shortens the row's training, for a quick trial."""

    row: Row
    column: Column
    seed: int
    data: Path
    out: Path
    rounds: int | None = None

    @property
    def name(self) -> str:
        return f"{self.row.name}/{self.column.label}-{self.seed}"

    @property
    def recording(self) -> Path:
        """The folder of the row's recording at this seed, which all rules share."""
        return self.out / "recordings" / self.row.name / str(self.seed)

    @property
    def is_reference(self) -> bool:
        """Whether it is the cell that is recorded: one in which honest nodes stay clean."""
        return self.column.defence == {"name": "oracle" if self.row.is_attacked else "mean"}

    def experiment(self) -> Experiment:
        changes = {
            "defence": self.column.defence,
            "seed": self.seed,
            "closing_rounds": self.row.closing_rounds,
            "evaluate.sample": _TRIAL_ROWS,
            "transport": "memory",
            "device": "cpu",
            "threads": 1,
            "checkpoints": False,
        }
        if self.rounds:
            changes["training.rounds"] = self.rounds
        if self.column.defence["name"] == POOLED:
            changes |= {"defence": "alone", "task.split": POOLED}
        return load(self.row.settings(self.data, self.seed), changes)

    def setup(self) -> Setup:
        """Cells run in the order of their rows, so the last one's data usually serves again."""
        experiment = self.experiment()
        key = experiment.task.model_dump_json()
        if key not in _last_workload:
            _last_workload.clear()
            _last_workload[key] = load_workload(experiment)
        return Setup(experiment, _last_workload[key])

    def stored(self) -> Result | None:
        """The result of an earlier run, unless that had other settings."""
        if not self._file.exists():
            return None
        saved = json.loads(self._file.read_text())
        return Result(**saved["result"]) if saved["settings"] == self._settings else None

    def store(self, result: Result) -> None:
        self._file.parent.mkdir(parents=True, exist_ok=True)
        write_json(self._file, {"settings": self._settings, "result": asdict(result)})

    def forget(self) -> None:
        self._file.unlink(missing_ok=True)

    @property
    def _file(self) -> Path:
        return self.out / "cells" / f"{self.name}.json"

    @property
    def _settings(self) -> dict[str, Any]:
        return {"defence": self.column.defence, "rounds": self.rounds}
