"""`peerward export`: finds a node's last model in a run folder, and rebuilds it to be shipped."""

import shutil
import tempfile
from collections.abc import Mapping
from glob import escape
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from peerward.core import event_log
from peerward.core.errors import InputError, listed
from peerward.core.files import make_folder, require_empty
from peerward.core.machine import CPU
from peerward.core.randomness import seeded
from peerward.core.seeds import derive
from peerward.core.state import Schema
from peerward.data.options import TaskOptions
from peerward.lab.experiment import load_task
from peerward.lab.setup import load_workload
from peerward.runs import checkpoint, export, script_model
from peerward.runs.earlier import description_in, has_stale_model
from peerward.runs.kept import pack, unpack
from peerward.runs.record import NodeRecord, node_folder
from peerward.runs.stored import (
    CHECKPOINT,
    CONFIG,
    DESCRIPTION,
    FORMAT,
    JOINED,
    MODEL,
    PLAN,
    PRETRAINED,
    UNFINISHED,
    read_json,
)
from peerward.study.heard_file import read_heard
from peerward.study.names import name_of, with_names


def export_model(run: Path, out: Path, node: int | None, changes: Mapping[str, Any]) -> str:
    """Returns a sentence on what was written. The folder `out` is whole or absent."""
    require_empty(out)
    node = _choose_node(run, node)
    home, joined = node_folder(run, node), (run / JOINED).exists()
    is_final = _has_finished(home)
    saved = checkpoint.latest(home, CPU) if _can_restore(run, home) and not is_final else None
    if saved is None and has_stale_model(home):
        raise InputError(
            f"Node {node} was cut off after it had gone on past the model in {home}. Start it "
            "again, and let it finish a round."
        )
    make_folder(out.parent)
    with tempfile.TemporaryDirectory(dir=out.parent) as scratch:
        made = Path(scratch, "export")
        if joined and saved:
            script_model.restore_unfinished(home, saved["node"], restored := Path(scratch, "model"))
            how = _copy(restored, home, made)
        else:
            how = _copy(home, home, made) if joined else _rebuild(run, home, made, changes, saved)
        made.replace(out)
    last = saved["node"]["round"] if saved else _logged(home).rounds_done
    note = "" if is_final else f" Its run has not finished: this is the model after round {last}."
    if result := _logged(home).result:
        note = f" {result.text}"
    names = heard.names if (heard := read_heard(home)) else {}
    name = name_of(node, names)
    return f"Wrote the model of {name} to {out}.{with_names(note, names)} Load it with {how}."


def _logged(home: Path) -> NodeRecord:
    record = NodeRecord(int(home.name), "honest", [])
    for event in event_log.read(home / event_log.LOG):
        record.take(event)
    return record


def _has_finished(home: Path) -> bool:
    return _logged(home).done and script_model.is_in(home)


def _choose_node(run: Path, wanted: int | None) -> int:
    """By default, the first honest node that has finished, or else that has finished a round."""
    if not (run / JOINED).exists() and not ((run / PLAN).exists() and (run / CONFIG).exists()):
        raise InputError(f"{run} is not a run folder. Give the folder that --out or 'out' named.")
    homes = {int(home.name): home for home in run.glob("nodes/*") if home.name.isdigit()}
    ready = sorted(node for node, home in homes.items() if _has_model(run, home))
    if wanted is not None and wanted not in ready:
        raise InputError(
            f"Node {wanted} has no final model in {run}, nor one of an earlier round. Those that "
            f"have: {listed(ready) or 'none'}."
        )
    nodes = [] if (run / JOINED).exists() else read_json(run / PLAN)["nodes"]
    attackers = {node["id"] for node in nodes if node["role"] == "attacker"}
    honest = [node for node in ready if node not in attackers]
    if wanted is None and not honest:
        raise InputError(f"No honest node has a model in {run}. Let one finish a round first.")
    finished = (node for node in honest if _has_finished(homes[node]))
    return next(finished, honest[0]) if wanted is None else wanted


def _can_restore(run: Path, home: Path) -> bool:
    """Whether a checkpoint can be made into a model. A script's needs the model that it saved."""
    return (home / UNFINISHED).exists() or not (run / JOINED).exists()


def _has_model(run: Path, home: Path) -> bool:
    has_checkpoint = any(home.glob(CHECKPOINT.replace(".", "*.")))
    return script_model.is_in(home) or (
        _can_restore(run, home) and has_checkpoint and _logged(home).rounds_done > 0
    )


def _copy(saved: Path, home: Path, out: Path) -> str:
    """A script's model is in the folder `saved`, in its own library's format."""
    if (saved / PRETRAINED).exists():
        shutil.copytree(saved / PRETRAINED, out)
        adapters = (out / "adapter_config.json").exists()
        return "PeftModel.from_pretrained, on its base model" if adapters else "from_pretrained"
    out.mkdir()
    shutil.copy(saved / MODEL, out)
    export.write_description(out, read_json(home / DESCRIPTION))
    return export.WITH_CLASS


def _rebuild(
    run: Path, home: Path, out: Path, changes: Mapping[str, Any], saved: dict[str, Any] | None
) -> str:
    """From the checkpoint `saved`, or else from the node's final model."""
    experiment = load_task(run / CONFIG, changes)
    if description := description_in(home):
        build = experiment.source.rebuild(experiment.task, description)
    else:
        workload = load_workload(experiment, run)
        description, build = {"format": FORMAT, **workload.description}, workload.build_model
    # A checkpoint has no frozen weight, so those must be drawn as they were in the run.
    with seeded(derive(experiment.seed, "model"), CPU):
        model = build().eval()
    drawn = _drawn_at_random(model, build) if hasattr(model, "peft_config") else []
    if saved:
        personal = unpack(saved["node"]["kept"].get("personal", pack({})))
        schema = Schema(model, experiment.network.max_value, [escape(name) for name in personal])
        if schema.digest != saved["schema"]:
            raise InputError(f"The checkpoint in {home} does not fit the run's model.")
        schema.load(model, **saved["node"]["state"])
        model.load_state_dict(personal, strict=False)
    else:
        _load_final(model, home / MODEL)
    out.mkdir()
    export.write_description(out, {**description, "task": _task_of(experiment.task, model)})
    if not hasattr(model, "save_pretrained"):
        return export.write_torch(out, model, description)
    preprocessor = experiment.source.preprocessor(experiment.task)
    return export.write_pretrained(out, model, description.get("classes", []), preprocessor, drawn)


def _task_of(options: TaskOptions, model: Any) -> dict[str, Any]:
    """The settings that `peerward predict` needs. An export may be passed on, so it has no path,
    but for that of an adapter's base, which PEFT saves too."""
    if ":" in options.name:
        return {"name": options.name}
    unsaid = {"data", "schema_file", "download", "train_size", "test_size", "group", "ignore"}
    if hasattr(model, "save_pretrained") and not hasattr(model, "peft_config"):
        unsaid.add("model")
    return options.model_dump(mode="json", exclude_defaults=True, exclude=unsaid)


def _load_final(model: Any, path: Path) -> None:
    try:
        model.load_state_dict(load_file(path))
    except (SafetensorError, RuntimeError) as error:
        cause = " ".join(str(error).split())[:300]
        raise InputError(f"{path} does not fit the run's model: {cause}") from None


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
