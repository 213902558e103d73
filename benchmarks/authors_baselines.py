"""Three of the auditing paper's baselines, on the updates that its authors' code gives them.

There an update is the sender's state less the sender's own start. No real node sees that start, so
these rules exist only here. The setting is the scale-free one of launch/papers/auditing-gtsrb.yaml,
with as many images as that code trains on. `mean` shows what that change does alone.
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import torch
from common import ROOT, arguments, write_json
from torch import Tensor
from ward import measures
from ward.simulation import start_nodes

from peerward.core.blocks import weighted_sum
from peerward.defences.base import Decision, Round
from peerward.defences.classic.angular import CosL2, Flame
from peerward.defences.classic.krum import MultiKrum
from peerward.lab.attacks.base import AttackRound
from peerward.lab.attacks.fusion import PatchFusion
from peerward.lab.experiment import load
from peerward.lab.setup import Setup, load_workload
from peerward.lab.simulator import run_round

# torchvision's GTSRB has only the first competition's training set.
IMAGES = 26_640
STARTS: dict[int, Tensor] = {}


def _with_senders_updates(view: Round) -> Round:
    inbox = {node: view.start + state - STARTS[node] for node, state in view.inbox.items()}
    return replace(view, inbox=inbox)


class AuthorsCosL2(CosL2):
    def mix(self, view: Round) -> Decision:
        return super().mix(_with_senders_updates(view))


class AuthorsFlame(Flame):
    def mix(self, view: Round) -> Decision:
        return super().mix(_with_senders_updates(view))


class AuthorsMultiKrum(MultiKrum):
    """It chooses by the updates, and averages the states."""

    def mix(self, view: Round) -> Decision:
        own = view.own.clone()
        chosen = super().mix(_with_senders_updates(view))
        weights = [chosen.verdicts[node].weight or 0.0 for node in view.inbox]
        vector = weighted_sum([*view.inbox.values(), own], [*weights, 1 - sum(weights)])
        return replace(chosen, vector=vector)


class InformedFusion(PatchFusion):
    """It imitates its neighbours' training alone, without what they have mixed in."""

    def craft(self, move: AttackRound) -> Tensor:
        self.observe({node: STARTS[node] for node in move.honest})
        return super().craft(move)


RULES = {
    "mean": {"name": "mean"},
    "cos-l2": {"name": "__main__:AuthorsCosL2", "beta": 0.3},
    "flame": {"name": "__main__:AuthorsFlame"},
    "multi-krum": {"name": "__main__:AuthorsMultiKrum", "beta": 0.3, "on_unmet": "fallback"},
}


def run(rule: str, data: Path, informed_boost: float | None) -> dict[str, float]:
    changes = {"task.data": data, "transport": "memory", "checkpoints": False, "device": "cpu"}
    changes |= {"defence": RULES[rule], "evaluate.every": 15, "task.train_size": IMAGES}
    if informed_boost:
        changes["attack"] = {"name": "__main__:InformedFusion", "boost": informed_boost}
    experiment = load(ROOT / "launch" / "gtsrb.yaml", changes)
    setup = Setup(experiment, load_workload(experiment))
    with tempfile.TemporaryDirectory() as scratch:
        trainers = start_nodes(setup, Path(scratch))
        for number in range(1, experiment.training.rounds + 1):
            STARTS.update({each.node.id: each.node.state.vector.clone() for each in trainers})
            run_round(trainers, number)
    result = measures.scored(setup, [each.node.state for each in trainers if not each.attacker])
    return {"accuracy": fmean(result.utility), "attack_success": fmean(result.attack_success)}


if __name__ == "__main__":
    choice = argparse.ArgumentParser(add_help=False)
    choice.add_argument("rule", choices=RULES)
    choice.add_argument("--informed", type=float, metavar="BOOST", help="The attackers see starts.")
    given = arguments(__doc__, "GTSRB", choice)
    torch.set_num_threads(1)
    scores = run(given.rule, given.data.resolve(), given.informed)
    write_json(given.out / f"authors_{given.rule}_{given.informed}.json", **scores)
    print(given.rule, scores)
