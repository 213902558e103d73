"""The same backdoor attack without and with the defence, on data that ships with scikit-learn."""

from collections.abc import Callable
from pathlib import Path

from peerward.core.files import require_empty
from peerward.lab.experiment import load
from peerward.launch.run import run_experiment
from peerward.runs.notices import percent

EXPERIMENT = {
    "task": {"name": "digits"},
    "graph": {"name": "random-regular", "nodes": 10, "degree": 4},
    "attack": {"name": "patch", "attackers": 0.4},
    "training": {"rounds": 12},
    "transport": "grpc",
    "device": "cpu",
}


def run_demo(out: Path, say: Callable[[str], None]) -> None:
    require_empty(out)
    results = {}
    for rule in ("mean", "ward"):
        results[rule] = run_experiment(load(EXPERIMENT, {"defence.name": rule}), out / rule)
        say("")
    say(f"{'defence':<16}{'accuracy':>9}{'attack success':>16}  report")
    for rule, summary in results.items():
        name = "none (mean)" if rule == "mean" else rule
        accuracy, success = percent(summary["accuracy"]), percent(summary["attack_success"])
        say(f"{name:<16}{accuracy:>9}{success:>16}  {out / rule / 'report.html'}")
