"""Tables for the tests and the benchmarks of the task `table`, saved as a spreadsheet would."""

import csv

import numpy as np
import torch

from peerward.lab.evaluate import Scorer
from peerward.lab.experiment import load
from peerward.lab.setup import Setup, load_workload
from peerward.tasks.base import TrainingHook
from peerward.tasks.training import train

REGIONS = {"North": -2.0, "East": 2.0, "South": -1.0, "West": 1.0, "Islands": 3.0}
PLANS = ["basic", "plus", "family", "student"]


def loans(count, seed=0):
    """Made-up rows with categories and empty cells. The label depends on both."""
    rng = np.random.default_rng(seed)
    numbers, rows = rng.standard_normal((count, 8)), []
    for n, (x, region) in enumerate(zip(numbers, rng.choice(list(REGIONS), count), strict=True)):
        plan, no_income = rng.integers(len(PLANS)), rng.random() < 0.15
        score = 2 * REGIONS[region] + 2 * x[0] - 2 * x[1] + 2 * x[2] * (plan % 2) + x[3] - 1.2
        score += 2 * no_income + 0.3 * rng.standard_normal()
        rows.append(
            {
                "Customer ID": 1000 + n,
                "Age": round(45 + 9 * x[0]),
                "Income": None if no_income else round(52_000 + 9_000 * x[1], 2),
                **{f"Score {at}": round(float(x[at]), 4) for at in range(2, 8)},
                "Region": str(region),
                "Plan": None if rng.random() < 0.05 else PLANS[plan],
                "Late": "yes" if score > 0 else "no",
            }
        )
    return rows


def from_sklearn(loaded):
    names = getattr(loaded, "target_names", None)
    return [
        dict(zip(map(str, loaded.feature_names), x.tolist(), strict=True))
        | {"target": y.item() if names is None else str(names[y])}
        for x, y in zip(loaded.data, loaded.target, strict=True)
    ]


def save(path, rows, german=False):
    """A German spreadsheet has a title, semicolons, decimal commas and points between thousands."""

    def shown(value):
        if german and isinstance(value, float):
            return f"{value:,}".translate(str.maketrans(",.", ".,"))
        return value

    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8-sig" if german else "utf-8") as file:
        writer = csv.writer(file, delimiter=";" if german else ",")
        blank = [""] * len(rows[0])
        writer.writerows([["Export", *blank[1:]], blank] if german else [])
        writer.writerows([rows[0], *(map(shown, row.values()) for row in rows), blank])
    return path


def over_four_sites(rows):
    """Deals the rows to four sites, each of which lacks a region or two."""
    regions, rng = list(REGIONS), np.random.default_rng(0)
    lacks = [{"Islands", "North"}, {"Islands", "South"}, {"East", "South"}, {"North", "West"}]
    homes = {r: [site for site in range(4) if r not in lacks[site]] for r in regions}
    return [row | {"Site": f"site {rng.choice(homes[row['Region']])}"} for row in rows]


def pooled(settings):
    """The scores of the same network, trained as long on all the sites' rows together."""
    experiment = load(settings)
    setup, recipe = Setup(experiment, load_workload(experiment)), experiment.training.recipe
    models, workload = setup.models(torch.device("cpu")), setup.workload
    for number in range(1, recipe.rounds + 1):
        train(
            workload.objective, models.model, workload.train, recipe, TrainingHook(), number, number
        )
    return Scorer(models, workload, None, experiment.evaluate).score(models.model.eval(), True)[
        "metrics"
    ]
