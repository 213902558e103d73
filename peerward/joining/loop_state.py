"""What a script needs, beside its model's state, to go on as if it had never been stopped."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from peerward.core.errors import InputError
from peerward.core.randomness import Generator, generators_in, global_generators
from peerward.core.state import Schema, checksum, sum_of_bits
from peerward.joining.gradients import Gradients
from peerward.runs.earlier import upgraded_model_rest
from peerward.runs.kept import Generators


def kept_objects(keep: Any) -> tuple[dict[str, Any], list[Any]]:
    """The user's `keep=` as named objects, and the random generators among it."""
    if isinstance(keep, Mapping):
        items = {f"keep[{name!r}]": item for name, item in keep.items()}
    else:
        listed = keep if isinstance(keep, list | tuple) else [keep]
        items = {f"keep[{i}]": item for i, item in enumerate(listed) if item is not None}
    objects = {name: item for name, item in items.items() if not isinstance(item, Generator)}
    for name, item in objects.items():
        if not (hasattr(item, "state_dict") and hasattr(item, "load_state_dict")):
            raise InputError(
                f"{name} is a {type(item).__name__}, which has no state_dict() and "
                "load_state_dict(). Keep objects such as an optimiser or a scheduler."
            )
    return objects, [item for item in items.values() if isinstance(item, Generator)]


def generators_of(device: torch.device, audit: Any, kept: list[Any]) -> Generators:
    """The audit loader is often the one that trains, so its generators are kept too."""
    return Generators([*global_generators(device), *kept, *generators_in(audit)])


class ModelRest:
    """The parts of a model that do not travel: gradients that are still being accumulated, tensors
    that stay local, frozen weights that the script changes, such as a teacher's, and the checksum
    of the other frozen weights. `first` is the checksum of them all at the start of the run."""

    def __init__(self, model: nn.Module, schema: Schema, first: str, gradients: Gradients) -> None:
        self._gradients = gradients
        self._model, self._local, self.first = model, schema.local, first
        self._sums = {
            name: sum_of_bits(p)
            for name, p in model.named_parameters()
            if not p.requires_grad and name not in schema.personal
        }
        self._changed: set[str] = set()
        self._constant = first

    def state_dict(self) -> dict[str, Any]:
        tensors = self._model.state_dict()
        unchanged = (name for name in self._sums.keys() - self._changed)
        self._note_changed({n for n in unchanged if sum_of_bits(tensors[n]) != self._sums[n]})
        return {
            "first": self.first,
            "frozen": self._constant,
            "changed": {name: tensors[name] for name in sorted(self._changed)},
            "buffers": {name: tensors[name] for name in self._local},
            **self._gradients.state_dict(),
        }

    def _note_changed(self, names: set[str]) -> None:
        if names - self._changed:
            self._changed |= names
            tensors = self._model.state_dict()
            self._constant = checksum(tensors[n] for n in self._sums if n not in self._changed)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state = upgraded_model_rest(state)
        self._note_changed(set(state["changed"]))
        if state["frozen"] != self._constant:
            raise InputError(
                "The model's frozen weights differ from those at the checkpoint. Load the same "
                "ones, or seed torch before building them, or start in a new folder."
            )
        self.first = state["first"]
        tensors: dict[str, Tensor] = self._model.state_dict()
        for name, value in (state["buffers"] | state["changed"]).items():
            tensors[name].copy_(value)
        self._gradients.load_state_dict(state)
