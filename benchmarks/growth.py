"""Start-up, cost per node as the cluster grows, and a node's memory over 200 rounds."""

import statistics
import tempfile
import time
from pathlib import Path

import psutil
from common import Ratio, arguments, report
from launched import idle_experiment, launch, start

from peerward.core.event_log import LOG, Tail


def starting(data: Path, folder: Path) -> list[Ratio]:
    """Until all 20 nodes are built, GTSRB's training set read; and memory over a round."""
    experiment = {
        "task": {"name": "gtsrb", "data": str(data.absolute()), "test_size": 500},
        "defence": "mab",
        "training": {"rounds": 1, "epochs": 1},
        "device": "cpu",
    }
    run = launch(experiment, folder, watch_memory=True)
    return [
        Ratio("20 processes start / 15 s", run.when("start", 0) - run.began, 15, "s", at_most=1),
        Ratio("20 processes' PSS / 3 GB", run.peak_pss / 1e9, 3, "GB", at_most=1),
    ]


def per_node(nodes: int, transport: str, folder: Path) -> float:
    """Seconds a node and round, without the first round and the last, which also saves a model."""
    rounds = max(2, 600 // nodes)
    task = {"name": "workloads:idle", "count": 32 * nodes, "width": 64 if nodes > 100 else 630}
    run = launch(idle_experiment(nodes, rounds + 2, transport=transport, task=task), folder)
    first, last = (
        statistics.fmean(e.time for e in run.events if (e.kind, e.round) == ("round", number))
        for number in (1, rounds + 1)
    )
    return (last - first) / rounds / nodes


def over_rounds(folder: Path) -> Ratio:
    """Resident memory of one node of three, at round 40 and at round 200."""
    process = start(idle_experiment(3, 210, defence={"name": "mab", "defenders": 1.0}), folder)
    tail, pid, resident = Tail(folder / "run/nodes/0" / LOG), 0, {}
    while process.poll() is None:
        for event in tail.read():
            pid = event.data.get("pid", pid)
            if event.kind == "round" and event.round in (40, 200):
                resident[event.round] = psutil.Process(pid).memory_info().rss / 1e6
        time.sleep(0.02)
    return Ratio(
        "memory at round 200 / at round 40", resident[200], resident[40], "MB", at_most=1.05
    )


if __name__ == "__main__":
    given = arguments(__doc__, data="GTSRB")
    with tempfile.TemporaryDirectory() as scratch:
        ratios = [*starting(given.data, Path(scratch, "start")), over_rounds(Path(scratch, "long"))]
        for transport, what in (("grpc", "processes"), ("memory", "simulated")):
            few, many = (per_node(n, transport, Path(scratch, f"{what}{n}")) for n in (10, 100))
            ratios.append(Ratio(f"cost per node, 100 / 10 {what}", many, few, "s", at_most=1.25))
        simulated = per_node(1000, "memory", Path(scratch, "simulated"))
    report(
        given.out,
        "growth",
        ratios,
        seconds_a_node_and_round_with_1000_simulated=round(simulated, 4),
    )
