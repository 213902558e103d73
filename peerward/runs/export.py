"""Writes a model in the format of the library that it comes from, which loads without peerward."""

import warnings
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import nn

from peerward.core.files import write_json
from peerward.runs.checkpoint import save_model
from peerward.runs.stored import DESCRIPTION, MODEL

PROGRAM = "model.pt2"
WITH_CLASS = f"load_state_dict(safetensors.torch.load_file('{MODEL}')), on the model's class"
ADAPTER = "adapter_model.safetensors"


def write_description(out: Path, description: Mapping[str, Any]) -> None:
    write_json(out / DESCRIPTION, {k: v for k, v in description.items() if k != "renumbered"})


def write_pretrained(
    out: Path, model: Any, classes: list[str], preprocessor: Any, drawn: Collection[str]
) -> str:
    """A transformers or PEFT folder. Returns how to load it.

    `drawn` names the frozen weights that were drawn at random, such as a pooler that the base
    lacked. Nobody could rebuild those, so they go in with the adapters.
    """
    if classes:
        model.config.id2label = dict(enumerate(classes))
        model.config.label2id = {name: index for index, name in enumerate(classes)}
    for tensor in model.state_dict(keep_vars=True).values():
        tensor.data = tensor.data.contiguous()
    model.save_pretrained(out)
    if preprocessor is not None:
        preprocessor.save_pretrained(out)
    if not (out / ADAPTER).exists():
        return f"transformers' {type(model).__name__}.from_pretrained"
    tensors = model.state_dict()
    adapter = load_file(out / ADAPTER) | {name: tensors[name].clone() for name in drawn}
    save_file({n: t.clone() for n, t in adapter.items()}, out / ADAPTER, {"format": "pt"})
    return "PeftModel.from_pretrained, on its base model"


def write_torch(out: Path, model: nn.Module, description: Mapping[str, Any]) -> str:
    """The weights and, where the model can be traced, a program that needs no model class."""
    save_model(out / MODEL, model)
    if "input" not in description:
        return WITH_CLASS
    dtype = getattr(torch, description["input"]["dtype"].removeprefix("torch."))
    example = torch.zeros(2, *description["input"]["shape"], dtype=dtype)
    try:
        with warnings.catch_warnings(action="ignore"):
            any_batch = ({0: torch.export.Dim.DYNAMIC},)
            plain = model.to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
            program = torch.export.export(plain, (example,), dynamic_shapes=any_batch)
            # The example inputs would be the one pickled part of the file.
            program.example_inputs = None
            torch.export.save(program, out / PROGRAM)
    except Exception:  # Tracing fails in many ways, such as on control flow that depends on data.
        (out / PROGRAM).unlink(missing_ok=True)
        return WITH_CLASS
    return f"torch.export.load('{PROGRAM}').module(), or {WITH_CLASS}"
