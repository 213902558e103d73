"""The ranks of a torchrun job, linked outside the user's own process group.

A round can take far longer than that group's timeout, so no wait of ours may happen within it.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from safetensors.torch import load, save
from torch import Tensor

from peerward.core.errors import InputError, RunError
from peerward.net.rendezvous import Ranks, Rendezvous

T = TypeVar("T")
# A rank that dies closes its connections, which ends any wait for it at once.
_FOREVER = timedelta(days=365)
_TENSOR = "$tensor"


class Job:
    """Every rank must make the same calls in the same order."""

    def __init__(self, ranks: Ranks, startup: float) -> None:
        self.rank, self.world = ranks.rank, ranks.world
        self.store = Rendezvous(ranks, startup).store
        own = dist.PrefixStore("job", self.store)
        self._group: Any = dist.ProcessGroupGloo(own, self.rank, self.world, _FOREVER)

    def share(self, tensor: Tensor, root: int = 0) -> Tensor:
        """The root's values, on the CPU, in the shape and dtype that this rank gives."""
        staged = tensor.detach().cpu().contiguous()
        if staged.numel():
            with self._linked():
                self._group.broadcast(_bytes_of(staged), root).wait()
        return staged

    def send(self, tensor: Tensor, rank: int) -> None:
        if tensor.numel():
            with self._linked():
                self._group.send([_bytes_of(tensor.detach().cpu().contiguous())], rank, 0).wait()

    def receive(self, into: Tensor, rank: int) -> None:
        if into.numel():
            is_direct = into.is_cpu and into.is_contiguous()
            staged = into if is_direct else torch.empty(into.shape, dtype=into.dtype)
            with self._linked():
                self._group.recv([_bytes_of(staged)], rank, 0).wait()
            into.copy_(staged)

    def share_value(self, value: Any, root: int = 0) -> Any:
        """The root's tree of tensors and JSON values. Nothing is pickled."""
        data = _encoded(value) if self.rank == root else torch.empty(0, dtype=torch.uint8)
        size = int(self.share(torch.tensor([len(data)]), root))
        if self.rank == root:
            self.share(data, root)
            return value
        return _decoded(self.share(torch.empty(size, dtype=torch.uint8), root))

    def gather(self, value: Any) -> list[Any]:
        return [self.share_value(value, root) for root in range(self.world)]

    def together(self, work: Callable[[], T]) -> T:
        """Runs `work` at every rank. If it fails at any, it fails at all, with that message."""
        try:
            result = work()
        except BaseException as error:
            known = isinstance(error, InputError | RunError)
            text = str(error) if known else f"Rank {self.rank} failed: {error!r}"
            self.gather([isinstance(error, InputError), text])
            raise
        for is_input, text in filter(None, self.gather(None)):
            raise (InputError if is_input else RunError)(text)
        return result

    def close(self) -> None:
        """Letting go of the group closes its links, so that no other rank waits for this one."""
        self._group = None

    @contextmanager
    def _linked(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise RunError("Another rank of this job has ended. Start the job again.") from error


def _bytes_of(tensor: Tensor) -> Tensor:
    """A contiguous tensor of one element may have any stride, which `view` would refuse."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _encoded(value: Any) -> Tensor:
    tensors: dict[str, Tensor] = {}

    def place(tensor: Tensor) -> dict[str, str]:
        tensors[str(len(tensors))] = tensor.detach().cpu().contiguous().clone()
        return {_TENSOR: str(len(tensors) - 1)}

    text = json.dumps(value, default=place).encode()
    tensors["tree"] = torch.frombuffer(bytearray(text), dtype=torch.uint8)
    return torch.frombuffer(bytearray(save(tensors)), dtype=torch.uint8)


def _decoded(data: Tensor) -> Any:
    tensors = load(data.numpy().tobytes())
    return json.loads(
        tensors["tree"].numpy().tobytes(),
        object_hook=lambda value: tensors[value[_TENSOR]] if _TENSOR in value else value,
    )
