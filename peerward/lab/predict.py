"""`peerward predict`: runs an export on new rows, and writes its answers as CSV.

The model is built by peerward and filled from safetensors, so nothing in the folder is run.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn

from peerward.core.csv_text import csv_text
from peerward.core.errors import InputError
from peerward.core.files import make_folder, write_text
from peerward.core.machine import device_for
from peerward.data.tables.table import column_key
from peerward.lab.experiment import Experiment, load_task
from peerward.lab.saved_adapters import refuse_adapters
from peerward.runs.export import ADAPTER
from peerward.runs.stored import DESCRIPTION, MODEL, read_json
from peerward.tasks.predictions import Predictions


def predict(folder: Path, data: Path, out: Path, changes: Mapping[str, Any]) -> list[str]:
    """Returns what to tell the user."""
    if out.exists():
        raise InputError(f"{out} already exists and is never overwritten. Choose another --out.")
    description = read_json(folder / DESCRIPTION) if (folder / DESCRIPTION).is_file() else {}
    experiment = _experiment(folder, description, {**changes, "task.data": str(data)})
    model = _model(folder, experiment, description).to(device_for(experiment.device, 0)).eval()
    predictions = experiment.source.predict(experiment.task, description, model)
    make_folder(out.parent)
    write_text(out, csv_text(zip(*_columns(predictions), strict=True)))
    lines = [*predictions.notes, f"Wrote {len(predictions.table.rows):,} predictions to {out}."]
    return ["".join(c if c.isprintable() else ascii(c)[1:-1] for c in line) for line in lines]


def _experiment(
    folder: Path, description: Mapping[str, Any], changes: Mapping[str, Any]
) -> Experiment:
    task = description.get("task")
    if not isinstance(task, dict):
        raise InputError(
            f"{folder} has no {DESCRIPTION} that names its task. Give a folder that `peerward "
            "export` has written with this version, from a run of a built-in task."
        )
    if ":" in str(task.get("name")):
        raise InputError(
            f"{folder} is from a task of your own, whose inputs peerward has not prepared. Load "
            "the model in your own code."
        )
    is_whole = (folder / "config.json").is_file()
    own = {"model": str(folder)} if is_whole else {}
    experiment = load_task({"task": task | own}, changes)
    refuse_adapters(Path(getattr(experiment.task, "model", folder)))
    return experiment


def _model(folder: Path, experiment: Experiment, description: Mapping[str, Any]) -> nn.Module:
    try:
        model: Any = experiment.source.rebuild(experiment.task, description)()
        if hasattr(model, "peft_config"):
            from peft import set_peft_model_state_dict

            loaded = set_peft_model_state_dict(model, load_file(folder / ADAPTER))
            lacking = [key for key in loaded.missing_keys if ".lora_" in key]
            if strays := [*loaded.unexpected_keys, *lacking]:
                raise ValueError(f"{strays[0]} has no counterpart")
        elif not hasattr(model, "save_pretrained"):
            model.load_state_dict(load_file(folder / MODEL))
    except InputError:
        raise
    except (SafetensorError, OSError, RuntimeError, ValueError, KeyError, TypeError) as error:
        cause = " ".join(str(error).split())[:300]
        raise InputError(f"Cannot load the model in {folder}: {cause}. Export it again.") from None
    return model


def _columns(predictions: Predictions) -> list[list[Any]]:
    """The user's own columns as they were written, and then the answers, each under its name."""
    table = predictions.table
    own = [
        cells
        for cells in table.columns
        if cells.is_plain and (cells.name or any(cells.data.to_pylist()))
    ]
    columns = [[cells.name, *cells.data.take(table.rows).to_pylist()] for cells in own]
    taken = {column_key(cells.name) for cells in own}
    for name, values in predictions.answers.items():
        columns.append([f"new {name}" if column_key(name) in taken else name, *values])
    return columns
