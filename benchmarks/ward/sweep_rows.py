"""The rows whose settings are those of the sweep files in launch/sweeps."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from common import ROOT

from peerward.core.settings import Tree, merged, read_yaml
from peerward.lab.sweep import load_sweep
from ward.row import Row

SWEEPS = ROOT / "launch" / "sweeps"
# Each file, with the name of its data and the axis that holds its scenarios.
_FILES = (
    ("ward-hard.yaml", "gtsrb", "scenario"),
    ("ward-backdoors.yaml", "gtsrb", "attack.name"),
    ("ward-text.yaml", "pubmed", "scenario"),
)
_BY_DEFAULT = {("gtsrb", label) for label in ("no attack", "patch", "warp", "one-class", "ipm")}
_CLOSING_ROUNDS = 5


def _settings(file: Path, axis: str, label: str, data: Path, seed: int) -> Tree:
    cell, *_ = load_sweep(file, {}, {axis: label})
    tree = cell.experiment.resolved()
    tree["task"]["data"] = data / tree["task"]["name"]
    return tree


def _attacks(file: Path, axis: str) -> Iterator[tuple[str, str]]:
    """Each scenario's label, with the name of its attack."""
    values = read_yaml(file)["grid"][axis]
    for label in values:
        changes = values[label] if isinstance(values, dict) else {axis: label}
        yield label, merged({}, changes, file.parent)["attack"]["name"]


def rows() -> Iterator[Row]:
    # Its rounds are long, so nodes fit their own data well.
    full_size = partial(_settings, ROOT / "launch/papers/auditing-differences.yaml", "rule", "ward")
    yield Row("more/gtsrb/full-size/attacked", "more", full_size)
    for file, data, axis in _FILES:
        for label, attack in _attacks(SWEEPS / file, axis):
            group = "gtsrb" if (data, label) in _BY_DEFAULT else "more"
            stem = f"{data}/{label.lower().replace(' ', '-')}"
            if group == "more":
                stem = f"more/{stem}"
            settings = partial(_settings, SWEEPS / file, axis, label)
            if attack == "none":
                yield Row(f"{stem}/clean", group, settings, _CLOSING_ROUNDS)
            else:
                yield Row(f"{stem}/attacked", group, settings)
