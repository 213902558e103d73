"""Runs `ward` without one part at a time, in the case of ward-hard.yaml that the part is for."""

import json
import tempfile
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest.mock import patch

import torch
from common import ROOT, arguments

from peerward.defences.ward import idle, places, rule, search_plan, turns, withholding
from peerward.defences.ward.by_class import ClassScores
from peerward.defences.ward.trigger_scores import TriggerScores
from peerward.lab.sweep import load_sweep
from peerward.launch.run import run_experiment

SEEDS = (121, 122, 123)
KEYS = ("accuracy", "attack_success", "honest_refused", "hostile_refused")
NO_CLASS_STANDS_OUT = ClassScores(torch.ones(43), 1.0, "", False)
# For each part, its scenario and the change that takes it out.
PARTS: dict[str, tuple[str, AbstractContextManager[Any]]] = {
    "search": ("warp at dirichlet 0.5", patch.object(search_plan, "to_search", lambda *_: {})),
    "slope test": ("warp", patch.object(turns, "scores", lambda *_: NO_CLASS_STANDS_OUT)),
    "place test": (
        "one-class at dirichlet 0.5",
        patch.object(places, "scores", lambda *_: NO_CLASS_STANDS_OUT),
    ),
    "withholding": ("evader without a decoy", patch.object(withholding, "of", lambda *_: None)),
    "appeal": ("warp at dirichlet 0.5", patch.object(TriggerScores, "appeal", lambda *_: None)),
    "leaving out the idle": ("free-rider", patch.object(idle, "is_idle", lambda *_: False)),
    "unlearning": (
        "one-class at dirichlet 0.5",
        patch.object(rule, "unlearn", lambda _, __, mixed, *___: mixed),
    ),
}


def summary(data: Path, scenario: str, seed: int) -> dict[str, Any]:
    changes = {"seed": seed, "task.data": data, "checkpoints": False}
    only = {"scenario": scenario, "defence.name": "ward"}
    cell, *_ = load_sweep(ROOT / "launch" / "sweeps" / "ward-hard.yaml", changes, only)
    with tempfile.TemporaryDirectory() as out:
        return run_experiment(cell.experiment, Path(out), quiet=True)


def scores(data: Path, scenario: str, change: AbstractContextManager[Any]) -> dict[str, float]:
    # On skewed data a result depends much on the split, so one seed would say little.
    seeds = SEEDS if "dirichlet" in scenario else SEEDS[:1]
    with change:
        runs = [summary(data, scenario, seed) for seed in seeds]
    return {key: fmean(run[key] for run in runs) for key in KEYS if runs[0][key] is not None}


if __name__ == "__main__":
    options, found = arguments(__doc__, "GTSRB"), {}
    for part, (scenario, change) in PARTS.items():
        for name, each in ((scenario, nullcontext()), (f"{scenario}, without {part}", change)):
            if name not in found:
                found[name] = scores(options.data, scenario, each)
                print(name, found[name], flush=True)
    (options.out / "ward_ablation.json").write_text(json.dumps(found, indent=2))
