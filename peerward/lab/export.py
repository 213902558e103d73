"""`peerward export`: finds a node's final model in a run folder, and rebuilds it to be shipped."""

import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from peerward.core.errors import InputError, listed
from peerward.core.files import make_folder, require_empty
from peerward.core.machine import CPU
from peerward.core.randomness import seeded
from peerward.lab.experiment import load
from peerward.lab.setup import load_workload
from peerward.runs import export
from peerward.runs.record import node_folder
from peerward.runs.stored import (
    CONFIG,
    DESCRIPTION,
    FORMAT,
    JOINED,
    MODEL,
    PLAN,
    PRETRAINED,
    read_json,
)


def export_model(run: Path, out: Path, node: int | None, changes: Mapping[str, Any]) -> str:
    """Returns a sentence on what was written. The folder `out` is whole or absent."""
    require_empty(out)
    node = _choose_node(run, node)
    make_folder(out.parent)
    with tempfile.TemporaryDirectory(dir=out.parent) as scratch:
        made, home = Path(scratch, "export"), node_folder(run, node)
        joined = (run / JOINED).exists()
        how = _copy(home, made) if joined else _rebuild(run, home, made, changes)
        made.replace(out)
    return f"Wrote the model of node {node} to {out}. Load it with {how}."


def _choose_node(run: Path, wanted: int | None) -> int:
    """By default, the first honest node that has a final model."""
    if not (run / JOINED).exists() and not ((run / PLAN).exists() and (run / CONFIG).exists()):
        raise InputError(f"{run} is not a run folder. Give the folder that --out or 'out' named.")
    homes = [file.parent for name in (MODEL, PRETRAINED) for file in run.glob(f"nodes/*/{name}")]
    finished = sorted(int(home.name) for home in homes if home.name.isdigit())
    if wanted is not None and wanted not in finished:
        raise InputError(
            f"Node {wanted} has no final model in {run}. Those that have: "
            f"{listed(finished) or 'none'}."
        )
    nodes = [] if (run / JOINED).exists() else read_json(run / PLAN)["nodes"]
    attackers = {node["id"] for node in nodes if node["role"] == "attacker"}
    honest = [node for node in finished if node not in attackers]
    if wanted is None and not honest:
        raise InputError(f"No honest node has a final model in {run}. Finish the run first.")
    return honest[0] if wanted is None else wanted


def _copy(home: Path, out: Path) -> str:
    """A script's peer has already saved the model in its own library's format."""
    if (home / PRETRAINED).exists():
        shutil.copytree(home / PRETRAINED, out)
        adapters = (out / "adapter_config.json").exists()
        return "PeftModel.from_pretrained, on its base model" if adapters else "from_pretrained"
    out.mkdir()
    shutil.copy(home / MODEL, out)
    export.write_description(out, read_json(home / DESCRIPTION))
    return export.WITH_CLASS


def _rebuild(run: Path, home: Path, out: Path, changes: Mapping[str, Any]) -> str:
    experiment = load(run / CONFIG, changes)
    if (home / DESCRIPTION).exists():
        description = read_json(home / DESCRIPTION)
        build = experiment.source.rebuild(experiment.task, description)
    else:
        # Early run folders have no description, so the classes are read from the data.
        workload = load_workload(experiment, run)
        description, build = {"format": FORMAT, **workload.description}, workload.build_model
    with seeded(0, CPU):
        model = build().eval()
    drawn = _drawn_at_random(model, build) if hasattr(model, "peft_config") else []
    try:
        model.load_state_dict(load_file(home / MODEL))
    except (SafetensorError, RuntimeError) as error:
        cause = " ".join(str(error).split())[:300]
        raise InputError(f"{home / MODEL} does not fit the run's model: {cause}") from None
    out.mkdir()
    export.write_description(out, description)
    if not hasattr(model, "save_pretrained"):
        return export.write_torch(out, model, description)
    preprocessor = experiment.source.preprocessor(experiment.task)
    return export.write_pretrained(out, model, description.get("classes", []), preprocessor, drawn)


def _drawn_at_random(model: Any, build: Any) -> list[str]:
    """The frozen weights that differ between two builds, less what PEFT replaces or saves."""
    with seeded(1, CPU):
        other = dict(build().named_parameters())
    return [
        name
        for name, weight in model.named_parameters()
        if not weight.requires_grad
        and "original_module" not in name
        and ".lora_A." not in name
        and not torch.equal(weight, other[name])
    ]
