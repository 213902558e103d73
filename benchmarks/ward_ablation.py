"""Runs `ward` without one part at a time, in the case of ward-hard.yaml that the part is for."""

import json
import tempfile
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any
from unittest.mock import patch

from common import ROOT, arguments

from peerward.defences.ward import places, rule, search_plan, turns
from peerward.defences.ward.charges import Charge
from peerward.defences.ward.trigger_scores import TriggerScores
from peerward.lab.sweep import load_sweep
from peerward.launch.run import run_experiment

SEED, SKEWED_SEED = 71, 81
KEYS = ("accuracy", "attack_success", "honest_refused", "hostile_refused")
# For each part, its scenario and the change that takes it out.
PARTS: dict[str, tuple[str, AbstractContextManager[Any]]] = {
    "search": ("warp at dirichlet 0.5", patch.object(search_plan, "to_search", lambda *_: {})),
    "slope test": ("warp", patch.object(turns, "charge", lambda *_: Charge(0, ""))),
    "place test": (
        "one-class at dirichlet 0.5",
        patch.object(places, "charge", lambda *_: Charge(0, "")),
    ),
    "appeal": ("warp at dirichlet 0.5", patch.object(TriggerScores, "appeal", lambda *_: None)),
    "unlearning": ("evader", patch.object(rule, "unlearn", lambda _, __, mixed, *___: mixed)),
}


def scores(data: Path, scenario: str, change: AbstractContextManager[Any]) -> dict[str, Any]:
    seed = SKEWED_SEED if "dirichlet" in scenario else SEED
    changes = {"seed": seed, "task.data": data, "checkpoints": False}
    only = {"scenario": scenario, "defence.name": "ward"}
    cell, *_ = load_sweep(ROOT / "launch" / "sweeps" / "ward-hard.yaml", changes, only)
    with tempfile.TemporaryDirectory() as out, change:
        summary = run_experiment(cell.experiment, Path(out), quiet=True)
    return {key: summary[key] for key in KEYS}


if __name__ == "__main__":
    options, found = arguments(__doc__, "GTSRB"), {}
    for part, (scenario, change) in PARTS.items():
        for name, each in ((scenario, nullcontext()), (f"{scenario}, without {part}", change)):
            if name not in found:
                found[name] = scores(options.data, scenario, each)
                print(name, found[name], flush=True)
    (options.out / "ward_ablation.json").write_text(json.dumps(found, indent=2))
