"""A kept object whose state is sharded, such as the optimiser, as rank 0's checkpoint holds it."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from peerward.joining.ranks import Job
from peerward.joining.sharded.parts import Parts, split_dimension
from peerward.runs.kept import pack, unpack
from peerward.tasks.batches import Path, map_tensors, tensors_of


class GatheredObject:
    """At rank 0 its state has whole tensors, so a job may go on with another number of ranks.
    `sharded` lists those that were not, each as its place among the tensors and its dimension."""

    def __init__(self, item: Any, job: Job, parts: Parts) -> None:
        self.item = item
        self._job, self._parts = job, parts
        self._whole: dict[Path, Tensor] = {}

    def _sharded(self) -> dict[Path, Tensor]:
        found = tensors_of(self.item.state_dict())
        return {path: tensor for path, tensor in found.items() if isinstance(tensor, DTensor)}

    def gather(self) -> None:
        sharded = self._sharded()
        self._whole = {path: each for path, each in self._whole.items() if path in sharded}
        for path, tensor in sharded.items():
            if not self._job.rank and path not in self._whole:
                self._whole[path] = torch.empty(tensor.shape, dtype=tensor.dtype)
            self._parts.gather(tensor, self._whole.get(path))

    def state_dict(self) -> dict[str, Any]:
        state = self.item.state_dict()
        tensors = enumerate(tensors_of(state).values())
        sharded = {at: split_dimension(each) for at, each in tensors if isinstance(each, DTensor)}
        return {"state": map_tensors(self._whole.get, state), "sharded": sharded}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Loads rank 0's parts. `share` then loads the others'."""
        parts, tensors = self._parts_of(saved), tensors_of(saved["state"])
        self.item.load_state_dict(map_tensors(parts.get, saved["state"]))
        self._whole = {path: tensors[path] for path in parts}

    def _parts_of(self, saved: dict[str, Any]) -> dict[Path, Tensor]:
        tensors = list(tensors_of(saved["state"]).items())
        return {
            tensors[at][0]: self._parts.sharded(tensors[at][1], dimension)
            for at, dimension in saved["sharded"].items()
        }

    def share(self) -> None:
        """Gives every rank its parts of rank 0's state."""
        job = self._job
        outline, shapes = unpack(job.share_value(None if job.rank else pack(self._outline())))

        def expanded(path: Path, tensor: Tensor) -> Tensor:
            return tensor.expand(shapes.get(path, tensor.shape))

        zeros = outline | {"state": map_tensors(expanded, outline["state"])}
        parts = self._parts_of(zeros) if job.rank else self._sharded()
        for path, tensor in parts.items():
            self._parts.scatter(tensor, self._whole.get(path))
        state = map_tensors(parts.get, outline["state"])
        job.together(lambda: self.item.load_state_dict(state) if job.rank else None)

    def _outline(self) -> tuple[dict[str, Any], dict[Path, list[int]]]:
        """The state with one zero in place of each whole tensor, and those tensors' shapes."""
        saved = self.state_dict()
        zeros = {path: whole.new_zeros(()) for path, whole in self._whole.items()}
        shapes = {path: list(whole.shape) for path, whole in self._whole.items()}
        return saved | {"state": map_tensors(zeros.get, saved["state"])}, shapes
