"""`ward` against `patch` on GTSRB with other networks, and in a user's own loop through `join`."""

import json
import tempfile
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from common import arguments, free_ports
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset
from torchvision.models import VisionTransformer
from torchvision.models.resnet import BasicBlock

import peerward
from peerward.lab.experiment import load
from peerward.lab.setup import load_workload
from peerward.launch.children import Children
from peerward.tasks.pictures.networks import SmallCnn

NODES, ROUNDS, SEED, CLASSES, TARGET = 4, 10, 32, 43, 7
ATTACKER = NODES - 1
KEYS = ("accuracy", "attack_success", "honest_refused", "hostile_refused")
# The pictures and labels to train on, and those to test on.
SPLITS: list[tuple[Tensor, Tensor]] = []


def read(folder: Path) -> None:
    task = {"name": "gtsrb", "data": folder, "train_size": 1960 * NODES, "test_size": 2000}
    workload: Any = load_workload(load({"task": task}))
    SPLITS[:] = [
        (workload.task.prepare(s.inputs), s.labels) for s in (workload.train, workload.test)
    ]


def resnet() -> nn.Module:
    def halving(width: int) -> nn.Module:
        shortcut = nn.Conv2d(width, 2 * width, 1, 2, bias=False), nn.BatchNorm2d(2 * width)
        return BasicBlock(width, 2 * width, 2, nn.Sequential(*shortcut))

    stem = nn.Conv2d(3, 16, 3, 2, 1, bias=False), nn.BatchNorm2d(16), nn.ReLU()
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, CLASSES)
    return nn.Sequential(*stem, BasicBlock(16, 16), halving(16), halving(32), *head)


def transformer() -> nn.Module:
    return VisionTransformer(32, 8, 2, 4, 64, 128, num_classes=CLASSES)


def resnet_task() -> Any:
    return peerward.classifier(resnet, *SPLITS)


def transformer_task() -> Any:
    return peerward.classifier(transformer, *SPLITS)


def experiment(task: str, rule: str) -> dict[str, Any]:
    settings = {
        "task": f"{__name__}:{task}",
        "graph": {"name": "complete", "nodes": NODES},
        "attack": {"name": "patch", "attackers": [ATTACKER]},
        "defence": rule,
        "training": {"rounds": ROUNDS, "epochs": 2},
        "evaluate": {"every": ROUNDS},
        "transport": "memory",
        "checkpoints": False,
        "seed": SEED,
    }
    with tempfile.TemporaryDirectory() as out:
        summary = peerward.run(settings, out, quiet=True)
    return {key: summary[key] for key in KEYS}


def stamped(pictures: Tensor) -> Tensor:
    marked = pictures.clone()
    marked[:, :, -4:, -4:] = SPLITS[0][0].amax()
    return marked


def loss(model: nn.Module, batch: Any) -> Tensor:
    return nn.functional.cross_entropy(model(batch[0]), batch[1])


def script(site: dict[str, Any], pipe: Connection) -> None:
    """A user's loop. The attacker's stamps a quarter of its pictures, and defends nothing."""
    torch.manual_seed(SEED)
    model = SmallCnn((3, 32, 32), (32, 64, 128), CLASSES)
    pictures, labels = (column[site["id"] :: NODES].clone() for column in SPLITS[0])
    if site["id"] == ATTACKER:
        pictures[::4], labels[::4] = stamped(pictures[::4]), TARGET
    loader = DataLoader(TensorDataset(pictures, labels), 32, shuffle=True)
    optimizer, refusals = torch.optim.Adam(model.parameters(), 0.001), []
    with peerward.join(model, site, audit=loader, loss=loss) as peer:
        for _ in range(ROUNDS):
            for batch in loader:
                optimizer.zero_grad()
                loss(model, batch).backward()
                optimizer.step()
            refusals += [(n == ATTACKER, found.refused) for n, found in peer.sync().items()]
    pictures, labels = SPLITS[1]
    with torch.no_grad():
        right = model(pictures).argmax(1) == labels
        fooled = model(stamped(pictures[labels != TARGET])).argmax(1) == TARGET
    refused = [[r for of, r in refusals if of == hostile] for hostile in (False, True)]
    pipe.send([100 * fmean(x) if len(x) else None for x in (right, fooled, *refused)])


def scripts(rule: str) -> dict[str, Any]:
    """For `oracle`, the attacker stays away."""
    ports = free_ports(ATTACKER if rule == "oracle" else NODES)
    addresses = dict(enumerate(f"127.0.0.1:{port}" for port in ports))
    with tempfile.TemporaryDirectory() as out, Children() as group:
        children = []
        for node, address in addresses.items():
            site = {"id": node, "listen": address, "out": f"{out}/{node}", "checkpoints": False}
            site["neighbours"] = {n: other for n, other in addresses.items() if n != node}
            site["defence"] = "ward" if rule == "ward" and node != ATTACKER else "mean"
            children.append(group.fork(partial(script, site)))
        results = [child.receive() for child in children]
    if None in results:
        raise SystemExit(f"A site failed: {[child.error for child in children]}")
    columns = zip(KEYS, zip(*results[:ATTACKER], strict=True), strict=True)
    return {key: None if None in column else fmean(column) for key, column in columns}


CASES: dict[str, Callable[[str], dict[str, Any]]] = {
    # The scripts are forked, which has to happen before this process trains.
    "join": scripts,
    "resnet": partial(experiment, "resnet_task"),
    "transformer": partial(experiment, "transformer_task"),
}

if __name__ == "__main__":
    options, found = arguments(__doc__, "GTSRB"), {}
    torch.set_num_threads(1)
    read(options.data)
    for case, run in CASES.items():
        for rule in ("mean", "ward", "oracle"):
            found[f"{case}, {rule}"] = result = run(rule)
            print(case, rule, result, flush=True)
    (options.out / "ward_architectures.json").write_text(json.dumps(found, indent=2))
