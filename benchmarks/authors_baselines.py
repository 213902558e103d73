"""The auditing paper's rules and attackers, with what its authors' code lets them see.

There an update is the sender's state less the sender's own start, an attacker knows every honest
update, and on GTSRB an ordinary node of `mab` hears the whole network. No real node sees any of
these, so they exist only here. The settings are the paper's, with the images and the trigger of
that code. `mean`, `trimmed-mean`, `mab` and `oracle` are our own.
"""

import argparse
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any
from urllib.parse import quote

import networkx as nx
import numpy as np
import torch
from authors_run import rounds, started
from common import ROOT, arguments, write_json
from torch import Tensor

from peerward.core import settings
from peerward.core.blocks import gram, squared_distances, weighted_sum
from peerward.core.buffers import blank_like
from peerward.core.state import generator
from peerward.defences.base import Decision, Round, Rule
from peerward.defences.mab.rule import Mab
from peerward.lab.attacks.base import Attack, AttackRound
from peerward.lab.attacks.fusion import EmbeddingFusion, PatchFusion
from peerward.lab.experiment import Experiment, load
from peerward.lab.plan import make_plan
from peerward.lab.setup import Setup, assignments, load_workload
from peerward.peer.node import Node
from peerward.tasks.base import Samples, Workload

# torchvision's GTSRB has only the first competition's training set.
SETTINGS = {"gtsrb": {"task.train_size": 26_640}, "pubmed": {"attack.intensity": 5}}
# The authors' attackers and defenders, by graph, placement and seed. Their log names the attackers
# around topology-aware places. The rest is rebuilt from their seeds.
LAYOUTS: dict[tuple[str, str, int], tuple[list[int], list[int] | float]] = {
    ("scale-free", "topology", 1): ([5, 9, 12, 16, 18, 19], 0.2),
    ("scale-free", "topology", 2): ([1, 7, 13, 15, 17, 18], 0.2),
    ("scale-free", "topology", 3): ([2, 5, 7, 11, 13, 18], 0.2),
    ("scale-free", "random", 1): ([4, 5, 12, 14, 17, 18], [1, 6, 16, 19]),
    ("scale-free", "random", 2): ([8, 11, 13, 17, 18, 19], [10, 12, 15, 16]),
    ("scale-free", "random", 3): ([5, 12, 14, 15, 16, 17], [3, 6, 11, 13]),
    ("random-regular", "random", 1): ([2, 3, 8, 9, 17, 19], [0, 5, 12, 14]),
    ("random-regular", "random", 2): ([1, 3, 6, 8, 16, 17], [11, 14, 18, 19]),
    ("random-regular", "random", 3): ([0, 1, 4, 10, 15, 18], [3, 5, 8, 19]),
}
NODES: list[Node] = []
STARTS: dict[int, Tensor] = {}
SENT: dict[int, Tensor] = {}


def _with_senders_updates(view: Round) -> Round:
    inbox = {node: view.start + state - STARTS[node] for node, state in view.inbox.items()}
    return replace(view, inbox=inbox)


class _ByAngle(Rule):
    """It chooses among the updates, and adds their clipped mean to the node's own start."""

    noise = 0.0

    def choose(self, cosines: np.ndarray) -> Sequence[int]:
        """Row 0 is the node's own update."""
        raise NotImplementedError

    def mix(self, view: Round) -> Decision:
        states = [view.own, *_with_senders_updates(view).inbox.values()]
        products = gram(states, view.start)
        norms = np.sqrt(products.diagonal())
        kept = list(self.choose(products / np.outer(norms, norms)))
        limit = float(np.median(norms[kept]))
        weights = np.minimum(1, limit / norms[kept]) / len(kept)
        noise = torch.randn(len(view.start), generator=self.context.rng(view.number, "rule"))
        rows = [*(states[row] for row in kept), view.start, noise.to(view.start)]
        return Decision(weighted_sum(rows, [*weights, 1 - weights.sum(), self.noise * limit]))


class AuthorsCosL2(_ByAngle):
    """It rounds the number of neighbours kept down, where ours rounds the number dropped down."""

    def choose(self, cosines: np.ndarray) -> Sequence[int]:
        neighbours = max(1, int((1 - self.options.beta) * (len(cosines) - 1)))
        return np.argsort(-cosines[0])[: 1 + neighbours].tolist()


class AuthorsFlame(_ByAngle):
    """It keeps the node's own cluster, however small, where FLAME keeps a majority."""

    noise = 0.001

    def choose(self, cosines: np.ndarray) -> Sequence[int]:
        return sorted(nx.node_connected_component(nx.from_numpy_array(cosines > 0.5), 0))


class AuthorsMultiKrum(Rule):
    """It chooses by the updates and averages the states. A score sums the squared distances to
    the n − f − 1 nearest, which is one more than Krum's."""

    def mix(self, view: Round) -> Decision:
        updated = [*_with_senders_updates(view).inbox.values(), view.own]
        distances = np.sort(squared_distances(gram(updated, view.start)))
        count = len(updated) - int(self.options.beta * len(updated))
        kept = distances[:, :count].sum(1).argsort(kind="stable")[:count]
        states = [*view.inbox.values(), view.own]
        return Decision(weighted_sum([states[row] for row in kept], [1 / count] * count))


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
    """It imitates the training of all honest nodes, without what they have mixed in."""

    def craft(self, move: AttackRound) -> Tensor:
        honest = {node.id: _sent_by(node) for node in NODES if node.spec.role != "attacker"}
        self.memory.update({str(node): STARTS[node] for node in honest})
        crafted = super().craft(replace(move, honest=honest))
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
    "oracle": {"name": "oracle"},
    "trimmed-mean": {"name": "trimmed-mean", "beta": 0.3, "on_unmet": "fallback"},
    "mab": {"name": "mab", "defenders": 0.2},
    "cos-l2": {"name": "__main__:AuthorsCosL2", "beta": 0.3},
    "flame": {"name": "__main__:AuthorsFlame"},
    "multi-krum": {"name": "__main__:AuthorsMultiKrum", "beta": 0.3},
    "mab-all": {"name": "__main__:AuthorsMab", "defenders": 0.2},
}


def workload_of(experiment: Experiment, draw: int | None) -> Workload:
    """With `draw`, the training set is another one of the same size, drawn with that seed."""
    if draw is None:
        return load_workload(experiment)
    task = experiment.task.model_copy(update={"train_size": None})
    whole = load_workload(experiment.model_copy(update={"task": task}))
    assert isinstance(whole.train, Samples) and experiment.task.train_size
    train = whole.train.draw(experiment.task.train_size, generator(draw))
    print("samples by class:", train.labels.bincount().tolist())
    return replace(whole, train=train)


def layout_of(graph: str, placement: str | None, seed: int) -> dict[str, Any]:
    """The settings of our graph, or with a placement, of the authors' own layout for it."""
    if placement is None:
        return {"graph.name": graph}
    if (graph, placement, seed) not in LAYOUTS:
        known = (f"--graph {g} --layout {p} --seed {s}" for g, p, s in LAYOUTS)
        raise SystemExit("We have these layouts of the authors':\n" + "\n".join(known))
    attackers, defenders = LAYOUTS[graph, placement, seed]
    path = ROOT / "benchmarks" / "authors_graphs" / f"{graph}-{seed}.txt"
    roles = {"attack.attackers": attackers, "defence.defenders": defenders}
    return {"graph.name": "file", "graph.path": path, **roles}


def run(given: argparse.Namespace) -> dict[int, dict[str, Any]]:
    """Each honest node's role and scores."""
    changes = {"transport": "memory", "checkpoints": False, "task.data": given.data.resolve()}
    changes |= {"defence": RULES[given.rule], **SETTINGS[given.task]}
    changes |= {"seed": given.seed, **layout_of(given.graph, given.layout, given.seed)}
    changes |= {"attack.name": INFORMED[given.task], **settings.assignments(given.set)}
    experiment = load(ROOT / "launch" / f"{given.task}.yaml", changes)
    setup = Setup(experiment, workload_of(experiment, given.draw))
    with started(setup, assignments(make_plan(experiment), setup.workload)) as trainers:
        NODES[:] = [each.node for each in trainers]
        # The starts take as much memory as the states, and only some classes read them.
        readers = (_ByAngle, AuthorsMultiKrum, _Informed)
        used = experiment.rule_type, experiment.attack_type
        recorded = NODES if any(issubclass(each, readers) for each in used) else []
        STARTS.update({node.id: blank_like(node.state.vector) for node in recorded})
        for _ in rounds(trainers):
            for node in recorded:
                STARTS[node.id].copy_(node.state.vector)
            SENT.clear()
        honest = [each for each in trainers if not each.attacker]
        return {t.node.id: {"role": t.node.spec.role, **t.scores(whole=True)} for t in honest}


if __name__ == "__main__":
    choice = argparse.ArgumentParser(add_help=False)
    choice.add_argument("rule", choices=RULES)
    choice.add_argument("--task", choices=SETTINGS, default="gtsrb")
    choice.add_argument("--graph", default="scale-free")
    choice.add_argument("--layout", choices=("topology", "random"), help="The authors' own.")
    choice.add_argument("--seed", type=int, default=0)
    choice.add_argument("--draw", type=int, help="A seed for another draw of the training set.")
    choice.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    given = arguments(__doc__, "the task's data", choice)
    torch.set_num_threads(1)
    nodes = run(given)
    scores = {key: fmean(n[key] for n in nodes.values()) for key in ("accuracy", "attack_success")}
    parts = given.task, given.rule, given.graph, given.layout, given.seed, given.draw, *given.set
    name = "_".join(map(str, parts))
    write_json(given.out / f"authors_{quote(name, safe='=')}.json", **scores, nodes=nodes)
    print(name, scores)
