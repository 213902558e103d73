"""States from GPU to GPU, on one nccl communicator that one thread drives.

nccl can deadlock when several communicators or threads post in different orders, and its watchdog
ends a process whose operation waits for long. So nothing is posted until both ends of an edge have
agreed over gloo that they are ready:

1. The lower rank says READY, once it has the state to send or the buffer to fill.
2. The higher rank, when it is ready too and its communicator is free, says POSTED and posts that
   one operation.
3. The lower rank posts, as one batch, all operations for which it has heard POSTED.

A posted operation thus waits only for a lower rank's thread, and never for anyone's training. The
lowest rank waits for nobody, so the waits cannot form a cycle. On CPU tensors the same steps run
on gloo, which is how they are tested.
"""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True, eq=False)
class _Transfer:
    operation: dist.P2POp
    # Only the higher rank has this. It tells the lower rank that the operation is being posted.
    announce: Callable[[], object] | None
    done: Future[None] = field(default_factory=Future)


class Communicator:
    """Every rank of the world makes one. It is the process's default group until it is closed."""

    def __init__(
        self, rank: int, world: int, store: dist.Store, device: torch.device, timeout: timedelta
    ) -> None:
        self._rank, self._device = rank, device
        backend = "nccl" if device.type == "cuda" else "gloo"
        own = dist.PrefixStore("states", store)
        dist.init_process_group(backend, store=own, rank=rank, world_size=world, timeout=timeout)
        # A batch that involves only some ranks must not be the communicator's first use.
        dist.all_reduce(torch.zeros(1, device=device))
        self._queue: deque[_Transfer] = deque()
        self._closed = False
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._drive, daemon=True)
        self._thread.start()

    def transfer(
        self,
        tensor: Tensor,
        other: int,
        sends: bool,
        tell: Callable[[], object],
        hear: Callable[[], object],
    ) -> None:
        """Sends or fills the tensor. `tell` and `hear` pass one signal over gloo."""
        lower = self._rank < other
        if lower:
            tell()
        hear()
        operation = dist.P2POp(dist.isend if sends else dist.irecv, tensor, other)
        transfer = _Transfer(operation, None if lower else tell)
        with self._changed:
            self._queue.append(transfer)
            self._changed.notify()
        transfer.done.result()

    def close(self, seconds: float) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join(seconds)
        if not self._thread.is_alive():
            # Under nccl it waits for every rank of the host, with no limit of its own.
            ending = threading.Thread(target=dist.destroy_process_group, daemon=True)
            ending.start()
            ending.join(seconds)

    def _drive(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
        while self._post_next():
            pass

    def _post_next(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._queue or self._closed)
            batch = [each for each in self._queue if not each.announce] or list(self._queue)[:1]
            self._queue = deque(each for each in self._queue if each not in batch)
        if not batch:
            return False
        try:
            if announce := batch[0].announce:
                announce()
            for work in dist.batch_isend_irecv([each.operation for each in batch]):
                work.wait()
            if self._device.type == "cuda":
                # nccl's wait holds up only the stream, and not this thread.
                torch.cuda.current_stream().synchronize()
        except RuntimeError as error:
            for each in batch:
                each.done.set_exception(error)
        else:
            for each in batch:
                each.done.set_result(None)
        return True
