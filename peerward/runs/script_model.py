"""A script's model on disk, in its own library's format.

A checkpoint holds only what changes. So that a script which is killed can still be exported, its
model is saved once at the start, with a layout that says where the checkpoint has each tensor.
"""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from peerward.core.buffers import free_spare_buffers
from peerward.core.files import whole_folder, write_json
from peerward.core.state import Schema
from peerward.runs import checkpoint, earlier
from peerward.runs.kept import unpack
from peerward.runs.stored import FORMAT, LAYOUT, MODEL, PRETRAINED, UNFINISHED, read_json


def save(folder: Path, model: Any, tokenizer: Any) -> None:
    """As MODEL or, for a Hugging Face model, as PRETRAINED, where LoRA is only its adapters."""
    # Saving copies a model on a GPU into host memory.
    free_spare_buffers()
    if not hasattr(model, "save_pretrained"):
        checkpoint.save_model(folder / MODEL, model)
        return
    with whole_folder(folder / PRETRAINED) as partial:
        model.save_pretrained(partial)
        if tokenizer is not None:
            tokenizer.save_pretrained(partial)


def is_in(folder: Path) -> bool:
    return (folder / MODEL).exists() or (folder / PRETRAINED).exists()


def follows_checkpoints(home: Path) -> bool:
    """Whether `save_unfinished` has saved a model that checkpoints can bring up to date."""
    layout = home / UNFINISHED / LAYOUT
    return layout.exists() and bool(read_json(layout)["sources"])


def save_unfinished(home: Path, model: Any, tokenizer: Any, schema: Schema) -> bool:
    """Returns whether later checkpoints can bring it up to date. They cannot where the library has
    renamed, split or joined a trained tensor as it saved the model."""
    with whole_folder(home / UNFINISHED) as partial:
        save(partial, model, tokenizer)
        sources = _sources(model, _shapes_in(partial))
        tensors = model.state_dict(keep_vars=True)
        covered = {id(tensors[name]) for name in sources.values()}
        trained = (entry for entry in schema.floats if entry not in schema.buffers)
        is_covered = all(id(tensors[entry.name]) in covered for entry in trained)
        spans = {
            part: {entry.name: [entry.span.start, entry.span.stop] for entry in entries}
            for part, entries in (("vector", schema.floats), ("extras", schema.others))
        }
        layout = {"format": FORMAT, "sources": sources if is_covered else {}, "spans": spans}
        write_json(partial / LAYOUT, layout)
    return is_covered


def _shapes_in(folder: Path) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {}
    for path in folder.rglob("*.safetensors"):
        with safe_open(path, "pt") as file:
            keys = file.keys()
            shapes |= {key: tuple(file.get_slice(key).get_shape()) for key in keys}
    return shapes


def _sources(model: Any, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, str]:
    """For each key of the saved files, the first name of that tensor in the model."""
    adapters = list(getattr(model, "peft_config", ()))
    # PEFT leaves these out of its keys. With several adapters, a key would stand for several.
    unsaid = {*adapters, "modules_to_save"} if len(adapters) == 1 else set()
    first_names, sources = dict[int, str](), {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        first_name = first_names.setdefault(id(tensor), name)
        key = ".".join(part for part in name.split(".") if part not in unsaid)
        if shapes.get(key) == tuple(tensor.shape):
            sources[key] = first_name
    return sources


def restore_unfinished(home: Path, node: Mapping[str, Any], out: Path) -> None:
    """Writes in the new folder `out` what `save` would have after the checkpoint of `node`."""
    layout = read_json(home / UNFINISHED / LAYOUT)
    shutil.copytree(home / UNFINISHED, out, ignore=shutil.ignore_patterns(LAYOUT))
    rest = earlier.upgraded_model_rest(unpack(node["kept"]["model"]))
    values: dict[str, Tensor] = rest["buffers"] | rest["changed"]
    for part, spans in layout["spans"].items():
        values |= {name: node["state"][part][start:stop] for name, (start, stop) in spans.items()}
    for path in out.rglob("*.safetensors"):
        tensors = load_file(path)
        for key, old in tensors.items():
            if (name := layout["sources"].get(key)) in values:
                new = values[name].clone()
                new = new.view(old.dtype) if name in layout["spans"]["extras"] else new
                tensors[key] = new.to(old.dtype).reshape(old.shape)
        save_file({key: each.clone() for key, each in tensors.items()}, path, {"format": "pt"})
