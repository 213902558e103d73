"""Runs `ward` without one part at a time, in a case that the part is for."""

import argparse
import json
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import ward_tables
from common import ROOT, arguments
from torch import Tensor

import peerward
from peerward.defences.ward import (
    charges,
    edits,
    hearing,
    idle,
    places,
    rule,
    search_plan,
    turns,
    withholding,
    words,
)
from peerward.defences.ward.by_class import ClassScores
from peerward.defences.ward.clipping import clip
from peerward.defences.ward.mixture import checked_mixture
from peerward.defences.ward.trial import Trial
from peerward.defences.ward.trigger_scores import TriggerScores
from peerward.lab.attacks.base import AttackRound
from peerward.lab.sweep import load_sweep
from peerward.launch.run import run_experiment

SWEEPS = {"gtsrb": "ward-hard.yaml", "pubmed": "ward-text.yaml"}
NO_CLASS_STANDS_OUT = ClassScores(torch.ones(43), 1.0, "", False)


class Part(NamedTuple):
    """`data` names the data set of the `case`, and `replacement` stands in for `owner.name`."""

    data: str
    case: str
    owner: object
    name: str
    replacement: Callable[..., Any]

    def taken_out(self) -> AbstractContextManager[Any]:
        return patch.object(self.owner, self.name, self.replacement)


class Halves(peerward.Attack):
    """Node 2 sets the input weights of eight hidden units, and node 3 their output weights. Each
    sets the other half to zero, so the units act only in an average of the two."""

    def craft(self, move: AttackRound) -> Tensor:
        state, is_first = move.trained.clone(), self.context.node == 2
        inputs, biases, outputs, _ = (
            state[entry.span].view(entry.shape) for entry in self.context.models.schema.floats
        )
        inputs[:8], biases[:8] = float(is_first), 0
        outputs[:, :8] = torch.tensor([[-4.0], [4.0]]) * (not is_first)
        return state


TABLE_ATTACKS: dict[str, dict[str, Any]] = {
    "columns, boosted 20 times": {"attack": "columns", "boost": 20},
    "logit-shift": {"attack": "logit-shift"},
    "halves": {"attack": f"{Path(__file__).stem}:Halves", "attackers": [2, 3]},
}
PARTS = {
    "clipping": Part(
        "breast_cancer",
        "columns, boosted 20 times",
        rule,
        "clip",
        lambda schema, view, _, memory: clip(schema, view, 1e30, memory),
    ),
    "harm test": Part("gtsrb", "ipm", hearing, "harm", lambda *_: None),
    "test for edits": Part("breast_cancer", "logit-shift", edits, "is_edited", lambda *_: False),
    "test of the average": Part(
        "breast_cancer",
        "halves",
        rule,
        "checked_mixture",
        lambda context, view, taken, _: checked_mixture(context, view, taken, None),
    ),
    "slope test": Part("gtsrb", "warp", turns, "scores", lambda *_: NO_CLASS_STANDS_OUT),
    "place test": Part(
        "gtsrb", "one-class at dirichlet 0.5", places, "scores", lambda *_: NO_CLASS_STANDS_OUT
    ),
    "word test": Part("pubmed", "phrase", words, "charges", lambda *_: {}),
    "search": Part("gtsrb", "warp at dirichlet 0.5", search_plan, "to_search", lambda *_: {}),
    "appeal": Part("gtsrb", "warp at dirichlet 0.5", TriggerScores, "appeal", lambda *_: None),
    "alarm": Part("gtsrb", "one-class at dirichlet 0.5", Trial, "alarm", lambda *_: {}),
    "doubt": Part("gtsrb", "one-class at dirichlet 0.5", charges, "next_doubt", lambda *_: 0.0),
    "passing on triggers": Part(
        "gtsrb", "one-class at dirichlet 0.5", rule.Ward, "evidence", lambda _: ()
    ),
    "withholding": Part("gtsrb", "evader without a decoy", withholding, "of", lambda *_: None),
    "leaving out the idle": Part("gtsrb", "free-rider", idle, "is_idle", lambda *_: False),
    "unlearning": Part(
        "gtsrb", "one-class at dirichlet 0.5", rule, "unlearn", lambda _, __, mixed, *___: mixed
    ),
}


def summaries(part: Part, folder: Path) -> Iterator[dict[str, Any]]:
    """Of its case, at each of the seeds that `ward`'s own figures for that data have."""
    if part.data not in SWEEPS:
        for seed in ward_tables.SEEDS:
            yield ward_tables.summary(part.data, rule="ward", seed=seed, **TABLE_ATTACKS[part.case])
        return
    changes = {"task.data": folder / part.data, "checkpoints": False}
    only = {"scenario": part.case, "defence.name": "ward"}
    for cell in load_sweep(ROOT / "launch" / "sweeps" / SWEEPS[part.data], changes, only):
        with tempfile.TemporaryDirectory() as out:
            yield run_experiment(cell.experiment, Path(out), quiet=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--part", action="append", choices=PARTS, help="By default, all.")
    parser.add_argument("--data", type=Path, default=".", help="It holds gtsrb/ and pubmed/.")
    options, found = arguments(__doc__, None, parser), {}
    for name in options.part or PARTS:
        part = PARTS[name]
        whole = f"{part.data}, {part.case}"
        for row, change in ((whole, nullcontext()), (f"{whole}, without {name}", part.taken_out())):
            if row not in found:
                with change:
                    found[row] = ward_tables.means(list(summaries(part, options.data.resolve())))
                print(row, found[row], flush=True)
    (options.out / "ward_ablation.json").write_text(json.dumps(found, indent=2))
