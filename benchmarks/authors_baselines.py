"""The auditing paper's rules and attackers, with what its authors' code lets them see.

There an update is the sender's state less the sender's own start, and on GTSRB an ordinary node of
`mab` hears the whole network. No real node sees either, so these rules exist only here. The
settings are the paper's, with the images and the trigger of that code. `mean` and `mab` are our
own, and show what those changes do alone.
"""

import argparse
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import torch
from common import ROOT, arguments, write_json
from torch import Tensor
from ward import measures
from ward.simulation import start_nodes

from peerward.core.blocks import weighted_sum
from peerward.core.buffers import blank_like, spilling_to
from peerward.defences.base import Decision, Round
from peerward.defences.classic.angular import CosL2, Flame
from peerward.defences.classic.krum import MultiKrum
from peerward.defences.mab.rule import Mab
from peerward.lab.attacks.base import Attack, AttackRound
from peerward.lab.attacks.fusion import EmbeddingFusion, PatchFusion
from peerward.lab.experiment import load
from peerward.lab.setup import Setup, load_workload
from peerward.lab.simulator import run_round
from peerward.peer.node import Node

# torchvision's GTSRB has only the first competition's training set.
SETTINGS = {"gtsrb": {"task.train_size": 26_640}, "pubmed": {"attack.intensity": 5}}
NODES: list[Node] = []
STARTS: dict[int, Tensor] = {}
SENT: dict[int, Tensor] = {}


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


def _sent_by(node: Node) -> Tensor:
    assert node.memory.sent and node.memory.sent.state
    return node.memory.sent.state.vector


class AuthorsMab(Mab):
    def mix(self, view: Round) -> Decision:
        if not SENT:  # A node that has mixed may write over the state that it sent.
            SENT.update({node.id: _sent_by(node).clone() for node in NODES})
        if self.context.node in self.context.defenders:
            return super().mix(view)
        others = {node: state for node, state in SENT.items() if node != self.context.node}
        mixed = super().mix(replace(view, inbox=others))
        return replace(mixed, verdicts={node: mixed.verdicts[node] for node in view.inbox})


class _Informed(Attack):
    """It imitates its neighbours' training alone, without what they have mixed in."""

    def craft(self, move: AttackRound) -> Tensor:
        self.memory.update({str(node): STARTS[node] for node in move.honest})
        crafted = super().craft(move)
        assert crafted is not None
        return crafted

    def observe(self, honest: Mapping[int, Tensor]) -> None:
        """It has no use for messages, and to keep them would take memory."""


class InformedPatch(_Informed, PatchFusion):
    pass


class InformedEmbedding(_Informed, EmbeddingFusion):
    pass


INFORMED = {"gtsrb": "__main__:InformedPatch", "pubmed": "__main__:InformedEmbedding"}
RULES = {
    "mean": {"name": "mean"},
    "mab": {"name": "mab", "defenders": 0.2},
    "cos-l2": {"name": "__main__:AuthorsCosL2", "beta": 0.3},
    "flame": {"name": "__main__:AuthorsFlame"},
    "multi-krum": {"name": "__main__:AuthorsMultiKrum", "beta": 0.3, "on_unmet": "fallback"},
    "mab-random": {"name": "__main__:AuthorsMab", "defenders": 0.2, "placement": "random"},
}


def run(given: argparse.Namespace) -> dict[str, float]:
    changes = {"transport": "memory", "checkpoints": False, "device": "cpu", "evaluate.every": 15}
    changes |= {"task.data": given.data.resolve(), "graph.name": given.graph, "seed": given.seed}
    changes |= {"defence": RULES[given.rule], **SETTINGS[given.task]}
    if given.informed:
        changes |= {"attack.name": INFORMED[given.task], "attack.boost": given.informed}
    experiment = load(ROOT / "launch" / f"{given.task}.yaml", changes)
    setup = Setup(experiment, load_workload(experiment))
    with tempfile.TemporaryDirectory() as scratch, spilling_to(Path(scratch)):
        trainers = start_nodes(setup, Path(scratch))
        NODES[:] = [each.node for each in trainers]
        STARTS.update({node.id: blank_like(node.state.vector) for node in NODES})
        for number in range(1, experiment.training.rounds + 1):
            for node in NODES:
                STARTS[node.id].copy_(node.state.vector)
            SENT.clear()
            run_round(trainers, number)
    result = measures.scored(setup, [each.node.state for each in trainers if not each.attacker])
    return {"accuracy": fmean(result.utility), "attack_success": fmean(result.attack_success)}


if __name__ == "__main__":
    choice = argparse.ArgumentParser(add_help=False)
    choice.add_argument("rule", choices=RULES)
    choice.add_argument("--task", choices=SETTINGS, default="gtsrb")
    choice.add_argument("--graph", default="scale-free")
    choice.add_argument("--seed", type=int, default=0)
    choice.add_argument("--informed", type=float, metavar="BOOST", help="The attackers see starts.")
    given = arguments(__doc__, "the task's data", choice)
    torch.set_num_threads(1)
    scores = run(given)
    name = f"{given.task}_{given.rule}_{given.graph}_{given.seed}_{given.informed}"
    write_json(given.out / f"authors_{name}.json", **scores)
    print(name, scores)
