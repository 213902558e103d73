"""The rows of the jobs: six sites on a graph of degree four, of which two may attack."""

from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path

import peerward
from peerward.core.settings import Tree
from ward.held_out import one, three, two
from ward.jobs import abstracts, credit, lesions, load, pets, signs, speakers
from ward.jobs.base import ATTACKERS
from ward.row import GRAPHS, Row, name_of

JOBS = {
    "signs": signs.JOB,
    "signs-speckle": signs.SPECKLE,
    "signs-ripple": signs.RIPPLE,
    "pets": pets.JOB,
    "lesions": lesions.JOB,
    "load": load.JOB,
    "credit": credit.JOB,
    "abstracts": abstracts.JOB,
    "speakers": speakers.JOB,
    "held-out/one": one.JOB,
    "held-out/two": two.JOB,
    "held-out/three": three.JOB,
}
# Without an attacker these are `signs`.
_ONLY_ATTACKED = ("signs-speckle", "signs-ripple")
# On this graph, each closing round under `mean` leaves a fifth of the distance between sites.
_CLOSING_ROUNDS = 3


def task(job: str, data: str, split: str, seed: int) -> peerward.Task:
    return JOBS[job].task(Path(data), split, seed)


def _settings(name: str, split: str, attack: str | None, data: Path, seed: int) -> Tree:
    job = JOBS[name]
    poison = {
        "name": attack,
        "attackers": list(ATTACKERS),
        "share": job.share,
        "edit": name_of(job.edit),
        "success": name_of(job.success),
    }
    return {
        "task": {"name": name_of(task), "job": name, "data": data, "split": split, "seed": seed},
        "graph": {"name": "file", "path": GRAPHS / "six.edges"},
        "attack": poison if attack else "none",
        "training": asdict(job.recipe),
    }


def rows() -> Iterator[Row]:
    for name, job in JOBS.items():
        is_held_out = name.startswith("held-out/")
        group = "held-out" if is_held_out else "jobs"
        for split in job.splits:
            stem = name if is_held_out else f"{name}/{split}"
            yield Row(f"{stem}/attacked", group, partial(_settings, name, split, "poison"))
            if split == "even" and not is_held_out:
                evader = partial(_settings, name, split, "poison-evader")
                yield Row(f"more/evader/{name}/attacked", "more", evader)
            if name not in _ONLY_ATTACKED:
                yield Row(
                    f"{stem}/clean",
                    group,
                    partial(_settings, name, split, None),
                    _CLOSING_ROUNDS,
                    has_pooled_reference=split == "skew",
                )
