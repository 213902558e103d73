"""Nested tensors and JSON values in one safetensors file. Nothing is pickled."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from peerward.core.errors import InputError, RunError
from peerward.core.files import atomically, require_format
from peerward.core.state import checksum
from peerward.runs import earlier
from peerward.runs.stored import CHECKPOINT

FORMAT = 1
_TENSOR = "$tensor"


class Contents:
    """What a checkpoint of this tree holds. Tensors with the same memory are held once."""

    def __init__(self, tree: dict[str, Any]) -> None:
        self._names: dict[object, str] = {}
        self._tensors: dict[str, Tensor] = {}
        self._text = json.dumps(tree, default=self._place)

    def _place(self, value: object) -> dict[str, str]:
        if not isinstance(value, Tensor):
            raise RunError(
                f"`memory` can hold tensors and JSON values, not {type(value).__name__}."
            )
        name = self._names.setdefault(_identity(value), str(len(self._names)))
        self._tensors.setdefault(name, value)
        return {_TENSOR: name}

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._tensors.values())

    def copy_all_but(self, constant: Iterable[Tensor]) -> None:
        """Takes copies in host memory, so that training may go on while they are written."""
        kept = {self._names.get(_identity(tensor)) for tensor in constant}
        for name in self._tensors.keys() - kept:
            tensor = self._tensors[name].detach()
            self._tensors[name] = tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)

    def write(self, path: Path) -> None:
        """It lets go of the tensors, so it serves once."""
        named = {name: each.detach().cpu().contiguous() for name, each in self._tensors.items()}
        text, self._tensors = self._text, {}
        metadata = {"peerward": str(FORMAT), "tree": text, "checksum": _checksum(text, named)}
        _write(path, named, metadata, keep=previous(path))


def _identity(tensor: Tensor) -> object:
    """An empty tensor has no address, nor has one of a class that wraps others."""
    if tensor.layout != torch.strided or not tensor.data_ptr():
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def save(path: Path, tree: dict[str, Any]) -> None:
    Contents(tree).write(path)


def previous(path: Path) -> Path:
    return path.with_suffix(f".previous{path.suffix}")


def _checksum(text: str, tensors: dict[str, Tensor]) -> str:
    ordered = [tensors[name] for name in sorted(tensors)]
    layout = repr([text, *((tuple(tensor.shape), tensor.dtype) for tensor in ordered)])
    return checksum(ordered) + xxhash.xxh3_64_hexdigest(layout.encode())


def damaged(path: Path, cause: object) -> InputError:
    fix = "Delete it to go on from the one before" if previous(path).exists() else "Restore it"
    return InputError(
        f"The checkpoint {path} is damaged ({cause}). {fix}, or start in a new folder."
    )


def load(path: Path, device: torch.device) -> dict[str, Any]:
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            require_format(json.loads(metadata.get("peerward", "null")), FORMAT, path)
            names = file.keys()
            tensors = {name: file.get_tensor(name) for name in names}
        if earlier.checksum_in(metadata) not in (None, _checksum(metadata["tree"], tensors)):
            raise damaged(path, "it does not match its checksum")

        def restored(value: dict[str, Any]) -> Any:
            """Each place gets a tensor of its own, since whoever takes it may edit it."""
            return tensors[value[_TENSOR]].to(device, copy=True) if _TENSOR in value else value

        return json.loads(metadata["tree"], object_hook=restored)
    except (SafetensorError, OSError, KeyError, json.JSONDecodeError) as error:
        raise damaged(path, error) from None


def latest(home: Path, device: torch.device) -> dict[str, Any] | None:
    """A node's. Where its last checkpoint is absent, the one before it is the last that is
    whole."""
    paths = (home / CHECKPOINT, previous(home / CHECKPOINT))
    if (path := next((path for path in paths if path.exists()), None)) is None:
        return None
    try:
        return earlier.upgraded_checkpoint(load(path, device), home)
    except (KeyError, TypeError) as error:
        raise damaged(path, repr(error)) from None


def save_model(path: Path, model: nn.Module) -> None:
    """Under the model's own keys, so that `load_state_dict` takes it."""
    _write(path, model.state_dict(), {"format": "pt"})


def _write(
    path: Path, tensors: dict[str, Tensor], metadata: dict[str, str], keep: Path | None = None
) -> None:
    apart, seen = {}, set()
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        memory = tensor.untyped_storage().data_ptr()
        # The format cannot store two tensors that share memory.
        apart[name] = tensor.clone() if memory in seen else tensor
        seen.add(memory)
    with atomically(path, keep) as partial:
        try:
            save_file(apart, partial, metadata)
        except SafetensorError as error:
            raise OSError(f"cannot write {path}: {error}") from None
