"""Undoes the steps that a trainer must take before it can be put where it was at a round."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from peerward.core.machine import CPU
from peerward.core.state import Schema
from peerward.runs.kept import Generators, Kept
from peerward.tasks.batches import map_tensors


class Snapshot:
    """A model, the `parts` that train it and random generators as they are now, in host memory."""

    def __init__(self, model: nn.Module, parts: Sequence[Any], generators: Sequence[Any]) -> None:
        self._model, self._schema = model, Schema(model)
        self._weights = self._schema.read(model, CPU)
        objects = [*parts, Generators(generators)]
        self._kept = Kept({str(at): item for at, item in enumerate(objects)})
        self._saved = map_tensors(lambda _, tensor: tensor.to("cpu", copy=True), self._kept.state())

    def restore(self) -> None:
        self._schema.load(self._model, self._weights.vector, self._weights.extras)
        self._kept.restore(self._saved)
