"""Moves a sharded tensor's parts between the ranks and one whole tensor in rank 0's host memory.

Parts go over the job's own links, so no GPU ever holds more than its part.
"""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard

from peerward.core.errors import InputError
from peerward.joining.ranks import Job

_FIX = "Shard it with fully_shard alone, on one mesh that has every rank."


def split_dimension(tensor: Tensor) -> int | None:
    """The dimension along which its parts are cut, or None if every rank has all of it."""
    if not isinstance(tensor, DTensor):
        return None
    *outer, last = tensor.placements
    if not all(each.is_replicate() for each in outer) or type(last) not in (Shard, Replicate):
        raise InputError(f"Tensor parallelism is not supported, and this model has it. {_FIX}")
    return last.dim if isinstance(last, Shard) else None


def local(tensor: Tensor) -> Tensor:
    """This rank's part, which shares its memory."""
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


class Parts:
    """The last dimension of the model's mesh holds the parts, and any before it hold replicas."""

    def __init__(self, job: Job, tensors: list[Tensor]) -> None:
        meshes = {each.device_mesh for each in tensors if isinstance(each, DTensor)}
        for tensor in tensors:
            split_dimension(tensor)
        if len(meshes) != 1 or next(iter(meshes)).size() != job.world:
            raise InputError(f"The model's parameters are not all on one mesh. {_FIX}")
        self._job = job
        (self._mesh,) = meshes
        self._rows: list[list[int]] = self._mesh.mesh.reshape(-1, self._mesh.shape[-1]).tolist()

    def _part(self, whole: Tensor, dimension: int | None, rank: int) -> Tensor:
        """As `torch.chunk` cuts them, so the last ranks' may be short or empty."""
        if dimension is None:
            return whole
        row = next(row for row in self._rows if rank in row)
        size = -(-whole.shape[dimension] // len(row))
        start = min(size * row.index(rank), whole.shape[dimension])
        return whole.narrow(dimension, start, min(size, whole.shape[dimension] - start))

    @torch.no_grad()
    def gather(self, tensor: Tensor, whole: Tensor | None) -> None:
        """Fills `whole`, which only rank 0 gives."""
        job, dimension = self._job, split_dimension(tensor)
        senders = [] if dimension is None else next(row for row in self._rows if 0 in row)
        if whole is None:
            if job.rank in senders:
                job.send(local(tensor), 0)
            return
        self._part(whole, dimension, 0).copy_(local(tensor))
        for rank in filter(None, senders):
            job.receive(self._part(whole, dimension, rank), rank)

    @torch.no_grad()
    def scatter(self, tensor: Tensor, whole: Tensor | None) -> None:
        """Fills each rank's part of `tensor` from `whole`, which only rank 0 gives."""
        job, dimension = self._job, split_dimension(tensor)
        if whole is None:
            job.receive(local(tensor), 0)
            return
        local(tensor).copy_(self._part(whole, dimension, 0))
        for rank in range(1, job.world):
            job.send(self._part(whole, dimension, rank), rank)

    def sharded(self, whole: Tensor, dimension: int | None) -> Tensor:
        """A sharded tensor with this rank's part of `whole`. It needs no other rank."""
        part = self._part(whole, dimension, self._job.rank)
        part = part.clone(memory_format=torch.contiguous_format)
        last = Replicate() if dimension is None else Shard(dimension)
        placements: list[Any] = [Replicate()] * (self._mesh.ndim - 1) + [last]
        stride = torch.empty(whole.shape, device="meta").stride()
        return DTensor.from_local(part, self._mesh, placements, shape=whole.shape, stride=stride)
