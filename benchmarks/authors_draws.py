"""A cell of the SWB paper's table, with the senders, shards and server of its authors' code.

Their attackers are nodes 0 to 5, and their shards and senders come from NumPy's old generator.
Their server weighs `mean` by sample counts, takes the lower of the middle two for `median`, draws
one set of rotations for `swb`, and trains on 1,000 samples of its own for `fltrust`. All else is as
in launch/papers/swb-cifar10.yaml.
"""

import argparse
from dataclasses import replace
from statistics import fmean
from typing import Any

import numpy as np
import torch
from authors_run import rounds, started
from common import ROOT, arguments, write_json
from torch import Tensor

from peerward.core.blocks import weighted_sum
from peerward.core.state import generator
from peerward.defences.base import Decision, Round, Rule
from peerward.defences.classic.angular import FlTrust
from peerward.defences.classic.coordinate import Median
from peerward.defences.classic.matrix import Inputs, Mixed
from peerward.defences.classic.swb import Swb, SwbDm
from peerward.lab.plan import make_plan
from peerward.lab.setup import Setup, assignments, load_workload
from peerward.lab.sweep import load_sweep
from peerward.tasks.base import Samples

SEEDS, SHARD_SEED = (42, 7), 123
NODES, SENDERS, ATTACKERS, ROUNDS, ROOT_SAMPLES = 20, 10, 6, 10, 1000
# These hold what the server knows: each node's sample count, and its own state of this round.
COUNTS: list[int] = []
SERVER: dict[str, Tensor] = {}


class AuthorsMean(Rule):
    """An attacker claims as many samples as the round's honest senders have on average."""

    def mix(self, view: Round) -> Decision:
        states = {**view.inbox, **({self.context.node: view.own} if view.counted else {})}
        senders = sorted(states)
        claim = int(fmean(COUNTS[node] for node in senders if node >= ATTACKERS))
        counts = np.array([COUNTS[node] if node >= ATTACKERS else claim for node in senders])
        return Decision(weighted_sum([states[node] for node in senders], counts / counts.sum()))


class AuthorsMedian(Median):
    @classmethod
    def combine(cls, inputs: Inputs, options: Any) -> Mixed:
        return Mixed(torch.stack(list(inputs.rows)).median(0).values)


class AuthorsFlTrust(FlTrust):
    needs_own = measures_against_own = False

    @classmethod
    def combine(cls, inputs: Inputs, options: Any) -> Mixed:
        return super().combine(replace(inputs, own=SERVER["state"]), options)


class AuthorsSwb(Swb):
    """All nodes draw the same rotations, and so hold one model. Ours each draw their own."""

    @classmethod
    def combine(cls, inputs: Inputs, options: Any) -> Mixed:
        rng = generator(round(inputs.progress * ROUNDS))
        return super().combine(replace(inputs, rng=rng), options)


class AuthorsSwbDm(AuthorsSwb, SwbDm):
    pass


RULES = {
    "mean": "AuthorsMean",
    "median": "AuthorsMedian",
    "fltrust": "AuthorsFlTrust",
    "swb": "AuthorsSwb",
    "swb-dm": "AuthorsSwbDm",
}


def shards(labels: np.ndarray) -> list[Tensor]:
    """Each class is dealt out in shares drawn from Dirichlet(0.5)."""
    rng, owners = np.random.RandomState(SHARD_SEED), np.empty_like(labels)
    for label in np.unique(labels):
        rows = rng.permutation(np.flatnonzero(labels == label))
        ends = (rng.dirichlet([0.5] * NODES).cumsum() * len(rows)).astype(int)
        owners[rows] = np.searchsorted(ends[:-1], np.arange(len(rows)), side="right")
    return [torch.from_numpy(np.flatnonzero(owners == node)) for node in range(NODES)]


def accuracy(given: argparse.Namespace, seed: int) -> float:
    changes = {"task.data": given.data.resolve(), "attack.attackers": list(range(ATTACKERS))}
    changes["seed"] = given.seed
    sweep = ROOT / "launch/papers/swb-cifar10.yaml"
    changes["defence.name"] = f"__main__:{RULES[given.rule]}"
    (cell,) = load_sweep(sweep, changes, {"rule": given.rule, "attack": given.attack})
    experiment = cell.experiment
    setup = Setup(experiment, load_workload(experiment))
    rng = np.random.RandomState(seed)
    senders = [set(rng.choice(NODES, SENDERS, replace=False).tolist()) for _ in range(ROUNDS)]
    samples = setup.workload.train
    assert isinstance(samples, Samples)
    rows = shards(samples.labels.numpy())
    COUNTS[:] = map(len, rows)

    def takes_part(node: int, number: int) -> bool:
        return node in senders[number - 1]

    ours = assignments(make_plan(experiment), setup.workload)
    places = [replace(each, shard=rows[each.node], takes_part=takes_part) for each in ours]
    with started(setup, places) as trainers:
        honest = trainers[-1]
        root = samples.draw(ROOT_SAMPLES, generator(SHARD_SEED))
        server = replace(honest, data=root.to(honest.node.spec.models.device))
        for number in rounds(trainers):
            if given.rule == "fltrust":
                state, _ = server.train(number, replace(server.recipe, epochs=1), None)
                SERVER["state"] = state.vector
        return honest.scores(whole=True)["accuracy"]


if __name__ == "__main__":
    choice = argparse.ArgumentParser(add_help=False)
    choice.add_argument("rule", choices=RULES)
    choice.add_argument("attack")
    choice.add_argument("--seed", type=int, default=0, help="For the first model and the batches.")
    given = arguments(__doc__, "CIFAR-10", choice)
    torch.set_num_threads(1)
    scores = {f"senders of seed {seed}": accuracy(given, seed) for seed in SEEDS}
    name = f"{given.rule}_{given.attack}_{given.seed}"
    write_json(given.out / f"authors_draws_{name}.json", **scores)
    print(name, scores)
