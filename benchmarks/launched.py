"""Starts `peerward run` as a user would, and reads back when things happened."""

import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from memory import peak

from peerward.core import event_log, events
from peerward.core.settings import dump_yaml


@dataclass(frozen=True)
class Run:
    began: float
    ended: float
    peak_pss: int
    events: list[events.Event]

    def when(self, kind: str, number: int) -> float:
        """When the last node reached this event."""
        return max(e.time for e in self.events if (e.kind, e.round) == (kind, number))

    def seconds(self, *phases: str) -> float:
        """In these phases, over all nodes and rounds."""
        rounds = (e.data["seconds"] for e in self.events if e.kind == "round")
        return sum(spent.get(phase, 0) for spent in rounds for phase in phases)


def idle_experiment(nodes: int, rounds: int, **changes: Any) -> dict[str, Any]:
    return {
        "task": {"name": "workloads:idle", "count": 32 * nodes},
        "graph": {"name": "random-regular", "nodes": nodes, "degree": min(4, nodes - 1)},
        "defence": "mean",
        "training": {"rounds": rounds, "optimizer": "sgd"},
        "device": "cpu",
        "imports": [str(Path(__file__).parent.absolute())],
    } | changes


def start(
    experiment: dict[str, Any], folder: Path, cpu_timed: bool = False
) -> subprocess.Popen[bytes]:
    folder.mkdir()
    (folder / "e.yaml").write_text(dump_yaml(experiment))
    program = (
        [str(Path(__file__).absolute().with_name("cpu_timed.py"))]
        if cpu_timed
        else ["-m", "peerward"]
    )
    command = [sys.executable, *program, "run", "e.yaml", "--out", "run", "--quiet"]
    return subprocess.Popen(command, cwd=folder)


def launch(
    experiment: dict[str, Any], folder: Path, watch_memory: bool = False, cpu_timed: bool = False
) -> Run:
    began = time.time()
    process = start(experiment, folder, cpu_timed)
    highest = peak(process, every=0.5) if watch_memory else 0
    if process.wait():
        raise SystemExit("The run failed.")
    logs = folder.glob("run/nodes/*/events.jsonl")
    return Run(
        began, time.time(), highest, [event for log in logs for event in event_log.read(log)]
    )
