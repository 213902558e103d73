"""GTSRB as 20 processes over gRPC beside a plain PyTorch loop, and the share that audits take.

Both sides do one round of the paper's setting, the first and so the slowest, with every core,
on loaded data.
"""

import copy
import statistics
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from common import Ratio, arguments, report
from launched import launch
from torch import nn
from torch.nn import functional

from peerward.core import event_log
from peerward.core.machine import cores, keep_freed_memory
from peerward.lab.experiment import load
from peerward.lab.plan import make_plan
from peerward.lab.setup import Setup, assignments, load_workload
from peerward.lab.simulator import start_all
from peerward.net.messages import Message
from peerward.tasks.base import Samples, Workload

EPOCHS, TEST = 5, 1000


def plain_loop(settings: dict[str, Any], workload: Workload) -> float:
    """What a researcher would write: the same shards, graph, network and optimiser."""
    places = assignments(make_plan(load(settings)), workload)
    task, train = workload.task, workload.train
    assert task and isinstance(train, Samples) and isinstance(workload.test, Samples)
    inputs, test = (task.prepare(s.inputs).contiguous() for s in (train, workload.test))
    first = nn.Sequential(
        *(nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(2048, 128), nn.ReLU(), nn.Linear(128, 43)),
    )
    models = [copy.deepcopy(first) for _ in places]
    torch.optim.Adam(first.parameters())  # Its first use imports much; that is not timed.
    began = time.perf_counter()
    for assignment, model in zip(places, models, strict=True):
        optimizer, shard = (
            torch.optim.Adam(model.parameters(), 1e-3),
            torch.as_tensor(assignment.shard),
        )
        for _ in range(EPOCHS):
            for rows in shard[torch.randperm(len(shard))].split(32):
                optimizer.zero_grad()
                functional.cross_entropy(model(inputs[rows]), train.labels[rows]).backward()
                optimizer.step()
    states = [copy.deepcopy(model.state_dict()) for model in models]
    for assignment, model in zip(places, models, strict=True):
        group = [states[node] for node in (assignment.node, *assignment.neighbours)]
        model.load_state_dict({k: torch.stack([s[k] for s in group]).mean(0) for k in group[0]})
        with torch.no_grad():
            torch.cat([model(batch).argmax(1) for batch in test.split(128)])
    return time.perf_counter() - began


def phases(settings: dict[str, Any], workload: Workload) -> dict[str, Counter[str]]:
    """By rule, seconds by phase at the paper's five epochs, for a defender with four neighbours,
    on one core. A first round searches every neighbour, so it counts as one of the paper's 15."""
    defenders, totals = {}, {"mab": Counter[str](), "ward": Counter[str]()}
    with tempfile.TemporaryDirectory() as scratch:
        for rule in totals:
            defence, training = {"name": rule, "defenders": 1.0}, {"rounds": 15, "epochs": EPOCHS}
            experiment = load(settings | {"defence": defence, "training": training})
            places = assignments(make_plan(experiment), workload)
            trainers = start_all(Setup(experiment, workload), places, Path(scratch, rule))
            defenders[rule] = next(each for each in trainers if len(each.node.neighbours) == 4)
        others = [trainers[node] for node in defenders["ward"].node.neighbours]
        for number, weight in ((1, 1), (2, 14)):
            states = {each.node.id: each.train(number, each.recipe, None)[0] for each in others}
            for rule, defender in defenders.items():
                for node, state in states.items():
                    defender.node.transport.mailbox.deliver(Message(node, number, state))
                defender.run_round()
                log = event_log.read(defender.node.store.folder / event_log.LOG)
                spent = next(e for e in reversed(log) if e.kind == "round").data["seconds"]
                own_work = spent.keys() & {"train", "audit", "evaluate"}
                totals[rule].update({phase: weight * spent[phase] for phase in own_work})
            # The others follow as if they had mixed, so that they stay as near as neighbours do.
            for other in others:
                other.node.state = defenders["ward"].node.state
    return totals


if __name__ == "__main__":
    given = arguments(__doc__, data="GTSRB")
    task = {"name": "gtsrb", "data": str(given.data.absolute()), "test_size": TEST}
    settings = {
        "task": task,
        "defence": "mean",
        "training": {"rounds": 1, "epochs": EPOCHS},
        "device": "cpu",
        "threads": 1,
    }
    with tempfile.TemporaryDirectory() as scratch:
        run = launch(settings, Path(scratch, "ours"), cpu_timed=True)
    ours = run.when("round", 1) - statistics.median(e.time for e in run.events if e.kind == "start")
    workload = load_workload(load(settings))
    plain = plain_loop(settings, workload)
    torch.set_num_threads(1)
    keep_freed_memory()
    mab, ward = phases(settings, workload).values()
    # All else is outside: sending, mixing, checkpoints, the launcher, and cores that stand idle.
    useful = run.seconds("train", "audit", "evaluate") / min(cores(), 20)
    ratios = [
        Ratio("plain loop / 20 processes", plain, ours, "s", at_least=1.5),
        Ratio(
            "outside training and evaluation / a round",
            ours - useful,
            ours,
            "s",
            at_most=0.1,
        ),
        Ratio(
            "mab's audits / a defender's rounds", mab["audit"], sum(mab.values()), "s", at_most=0.02
        ),
        Ratio("ward's audits / its training", ward["audit"], ward["train"], "s", at_most=1),
    ]
    report(
        given.out,
        "whole_run",
        ratios,
        seconds_to_start_and_report=round(run.ended - run.began - ours, 1),
    )
