"""Each rule's distance from the honest mean as attackers grow, beside E₀ + C√β fitted to `swb`.

The updates are real: one round of training on `digits`, at 20 nodes with Dirichlet 0.5 shards.
"""

import tempfile
from pathlib import Path
from statistics import NormalDist

import numpy as np
import torch
from common import arguments, write_json
from matplotlib.figure import Figure

from peerward import aggregate
from peerward.lab.experiment import load
from peerward.lab.plan import make_plan
from peerward.lab.setup import Setup, assignments, load_workload
from peerward.lab.simulator import start_all

RULES = (
    "mean",
    "median",
    "trimmed-mean",
    "krum",
    "multi-krum",
    "bulyan",
    "cos-l2",
    "flame",
    "fltrust",
    "geometric-median",
    "centered-clipping",
    "balance",
    "swb",
)
NODES = 20


def trained() -> tuple[torch.Tensor, torch.Tensor]:
    """The shared start, and each node's state."""
    experiment = load({"task": "digits", "partition": "dirichlet", "defence": "mean"})
    workload = load_workload(experiment)
    setup = Setup(experiment, workload)
    with tempfile.TemporaryDirectory() as scratch:
        trainers = start_all(setup, assignments(make_plan(experiment), workload), Path(scratch))
    states = [trainer.train(1, trainer.recipe, None)[0].vector for trainer in trainers]
    return trainers[0].node.state.vector, torch.stack(states)


def crafted(attack: str, honest: torch.Tensor, start: torch.Tensor) -> torch.Tensor:
    if attack == "ipm":
        return start - 2 * (honest.mean(0) - start)
    supporters = NODES // 2 + 1 - (NODES - len(honest))
    z = NormalDist().inv_cdf(max(0.5, 1 - supporters / len(honest)))
    return honest.mean(0) - z * honest.std(0)


def errors(attack: str, start: torch.Tensor, states: torch.Tensor) -> dict[str, list[float | None]]:
    """For 0 to 8 attackers; None where the rule's precondition fails."""
    found: dict[str, list[float | None]] = {rule: [] for rule in RULES}
    for f in range(9):
        honest = states[: NODES - f]
        matrix = torch.cat([honest, crafted(attack, honest, start).expand(f, -1)])
        for rule in RULES:
            fits = rule != "bulyan" or 4 * f + 3 <= NODES
            mixed = aggregate(rule, matrix, f / NODES, start=start) if fits else None
            found[rule].append(None if mixed is None else float((mixed - honest.mean(0)).norm()))
    return found


if __name__ == "__main__":
    out = arguments(__doc__).out
    start, states = trained()
    beta, results = np.arange(9) / NODES, {}
    figure = Figure((11, 4.5), layout="constrained")
    for axes, attack in zip(figure.subplots(1, 2, sharey=True), ("alie", "ipm"), strict=True):
        curves = errors(attack, start, states)
        swb = np.array(curves["swb"], float)
        # The least C for which the bound holds.
        slope = float(max(0, *((swb[1:] - swb[0]) / np.sqrt(beta[1:]))))
        for i, (rule, curve) in enumerate(curves.items()):
            axes.plot(beta, np.array(curve, float), ".-" if i < 10 else ".:", label=rule)
        axes.plot(beta, swb[0] + slope * np.sqrt(beta), "k--", label="E₀ + C√β")
        axes.set(
            title=attack, xlabel="share of attackers, β", ylabel="distance from the honest mean"
        )
        results[attack] = {"E0": swb[0], "C": slope, "errors": curves}
        print(
            f"{attack}: E0 {swb[0]:.2f}, C {slope:.2f}; at 30%:",
            {rule: curve[6] and round(curve[6], 2) for rule, curve in curves.items()},
        )
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center")
    figure.savefig(out / "error_curve.png")
    write_json(out / "error_curve.json", beta=beta.tolist(), results=results)
