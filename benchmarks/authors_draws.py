"""A cell of the SWB paper's table, with the senders that its authors' code draws for each round.

With half of the nodes taking part, a result depends mostly on how many attackers are drawn. The
authors' attackers are nodes 0 to 5, and their senders come from NumPy's old generator. All else is
as in launch/papers/swb-cifar10.yaml.
"""

import argparse
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
from common import ROOT, arguments, write_json

from peerward.lab.plan import Plan
from peerward.lab.sweep import load_sweep
from peerward.launch.run import run_experiment

SEEDS = (42, 7)
NODES, SENDERS, ATTACKERS, ROUNDS = 20, 10, 6, 10


def accuracy(rule: str, attack: str, data: Path, seed: int) -> float:
    rng = np.random.RandomState(seed)
    senders = [set(rng.choice(NODES, SENDERS, replace=False).tolist()) for _ in range(ROUNDS)]

    def takes_part(_: Plan, node: int, number: int) -> bool:
        return node in senders[number - 1]

    changes = {"task.data": data, "attack.attackers": list(range(ATTACKERS)), "threads": 1}
    sweep = ROOT / "launch/papers/swb-cifar10.yaml"
    (cell,) = load_sweep(sweep, changes, {"rule": rule, "attack": attack})
    with tempfile.TemporaryDirectory() as out, mock.patch.object(Plan, "takes_part", takes_part):
        return run_experiment(cell.experiment, Path(out), quiet=True)["accuracy"]


if __name__ == "__main__":
    choice = argparse.ArgumentParser(add_help=False)
    choice.add_argument("rule")
    choice.add_argument("attack")
    given = arguments(__doc__, "CIFAR-10", choice)
    data = given.data.resolve()
    scores = {f"seed {seed}": accuracy(given.rule, given.attack, data, seed) for seed in SEEDS}
    write_json(given.out / f"authors_draws_{given.rule}_{given.attack}.json", **scores)
    print(given.rule, given.attack, scores)
