"""The memory and the disk that a node needs beyond its training, and whether they are there."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch

from peerward.core.available import available_memory
from peerward.core.errors import InputError, RunError
from peerward.core.machine import is_out_of_memory
from peerward.net.messages import NetworkOptions
from peerward.tasks.working_models import WorkingModels

# A checkpoint has two states, and is written beside the last two.
_STATES_ON_DISK = 2 * 3


@dataclass(frozen=True)
class Needs:
    """In bytes. The node holds `states` states at once. `copy` is the model that it audits with on
    its `device`, where that is not the CPU."""

    state: int
    states: int
    copy: int
    device: torch.device
    disk: int

    @classmethod
    def of(
        cls,
        models: WorkingModels,
        neighbours: int,
        network: NetworkOptions,
        audits: bool,
        checkpoints: bool,
    ) -> Self:
        schema = models.schema
        # These are the neighbours' states, and the node's own before and after training.
        states = neighbours + 2
        states += neighbours + 1 if network.wire == "compact" else 0
        states += 3 * len(network.slow_sites)
        copy = 0
        if audits and models.device.type != "cpu":
            copy = sum((e.span.stop - e.span.start) * e.dtype.itemsize for e in schema.floats)
        return cls(
            schema.nbytes,
            states,
            copy,
            models.device,
            checkpoints * _STATES_ON_DISK * schema.nbytes,
        )

    @property
    def host(self) -> int:
        return self.state * self.states

    def __str__(self) -> str:
        parts = [f"{_size(self.host)} of memory for {self.states} states of {_size(self.state)}"]
        if self.copy:
            parts.append(f"{_size(self.copy)} on {self.device} for the model that it audits")
        if self.disk:
            parts.append(f"{_size(self.disk)} of disk for checkpoints, beside what is kept")
        return ", ".join(parts)

    def require_met(self, folder: Path) -> None:
        """Raises if they cannot be met even before training has taken its share."""
        smaller = "train fewer parameters, as with LoRA"
        free: float
        if self.host > (free := available_memory()):
            self._refuse(f"{_size(free)} of memory", f"Give it fewer neighbours, or {smaller}.")
        if self.copy > (free := _free_on(self.device)):
            self._refuse(f"{_size(free)} on {self.device}", f"Free some of it, or {smaller}.")
        if self.disk > (free := _free_for(folder)):
            fix = "Set 'out' to a larger disk, or 'checkpoints: false'."
            self._refuse(f"{_size(free)} of disk for {folder}", fix)

    def _refuse(self, free: str, fix: str) -> None:
        raise InputError(f"This site needs {self}, and has only {free}. {fix}")

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """Turns running out of memory into an error that says what the node holds."""
        try:
            yield
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            cause = str(error).partition("\n")[0][:200] or type(error).__name__
            raise RunError(
                f"This node ran out of memory in a round ({cause}). No neighbour is at fault. "
                f"Beside its training it holds {self}. Finished rounds are safe. Give it more "
                "memory, fewer neighbours or smaller audit batches."
            ) from error


def _free_on(device: torch.device) -> float:
    if device.type != "cuda":
        return float("inf")
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def _free_for(folder: Path) -> int:
    """The checkpoints that the folder has already will be replaced."""
    existing = next(each for each in (folder, *folder.absolute().parents) if each.exists())
    return shutil.disk_usage(existing).free + sum(
        file.stat().st_size for file in folder.glob("checkpoint*.safetensors")
    )


def _size(size: float) -> str:
    unit, scale = ("GB", 1e9) if size >= 1e9 else ("MB", 1e6) if size >= 1e6 else ("kB", 1e3)
    return f"{size / scale:.1f} {unit}"
