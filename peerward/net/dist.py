"""Point-to-point torch.distributed, for clusters whose processes are trusted to follow it.

Each edge has a gloo group of its own, since one failure breaks every link in a group. With nccl,
gloo still carries the headers, and states go from GPU to GPU in a group for each direction.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Collection
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from peerward.core.errors import RunError, listed
from peerward.net.codec import Codec, ReceiveBuffer
from peerward.net.mailbox import Mailbox
from peerward.net.messages import Collected, Message
from peerward.net.peer_pb2 import Header
from peerward.net.transport import Transport

# A frame starts with the length of its header, or with one of these.
_HEARTBEAT, _GOODBYE = 0, -1
_GOODBYE_SECONDS = 1.0
# The mailbox keeps the time. A timeout within gloo would close the link for good.
_FOREVER = timedelta(days=365)
# Within a group, "ready to receive" queues behind whatever is being sent, so the two directions
# take turns. From this size of state, each has a group of its own.
_LARGE = 1 << 24


class DistTransport(Transport):
    """With `fragile`, a broken link is an error, so that torchrun restarts every rank."""

    def __init__(
        self,
        node: int,
        neighbours: tuple[int, ...],
        codec: Codec,
        mailbox: Mailbox,
        store: dist.Store,
        nccl: bool = False,
        fragile: bool = False,
    ) -> None:
        super().__init__(neighbours, codec, mailbox)
        self._nccl, self._fragile = nccl, fragile
        # Making a group waits for its other end. In this order the waits cannot form a cycle.
        self._edges = [
            _Edge(node, other, store, codec, mailbox, nccl) for other in sorted(neighbours)
        ]
        for edge in self._edges:
            edge.start()

    def publish(self, message: Message) -> None:
        payload = self.codec.encode(message.state) if message.state else None
        size = 0 if payload is None else len(payload)
        header = Header(round=message.round, size=size, evidence=message.evidence)
        frame = torch.tensor(np.frombuffer(header.SerializeToString(), np.uint8))
        payload = payload if payload is None or self._nccl else payload.cpu()
        for edge in self._edges:
            edge.send(frame, payload)

    def collect(
        self, senders: Collection[int], tick: Callable[[frozenset[int]], None] | None = None
    ) -> Collected:
        collected = super().collect(senders, tick)
        broken = [e.other for e in self._edges if e.broken and e.other in collected.missing]
        if self._fragile and broken:
            raise RunError(f"Lost rank {listed(broken)} in round {self.mailbox.round}.")
        return collected

    def close(self, flush: bool = True) -> None:
        self.mailbox.close()
        for edge in self._edges:
            edge.leave()
        # A thread that is still inside gloo when the interpreter exits would abort the process.
        now = time.monotonic()
        for edge in self._edges:
            patient = flush and not self.mailbox.is_down(edge.other)
            edge.join(now + (self.mailbox.options.patience if patient else _GOODBYE_SECONDS))


class _Edge:
    def __init__(
        self, node: int, other: int, store: dist.Store, codec: Codec, mailbox: Mailbox, nccl: bool
    ) -> None:
        self.other = other
        self.broken = False
        self._codec, self._mailbox, self._nccl = codec, mailbox, nccl
        self._receive_buffer = ReceiveBuffer(codec.size)
        self._queue: deque[tuple[Tensor, Tensor | None]] = deque(maxlen=2)
        self._leaving = False
        self._changed = threading.Condition()
        rank, self._peer = int(node > other), int(node < other)
        name = f"edge-{min(node, other)}-{max(node, other)}"
        patience = timedelta(seconds=mailbox.options.startup)

        def gloo(name: str) -> Any:
            return dist.ProcessGroupGloo(dist.PrefixStore(name, store), rank, 2, patience)

        groups = [gloo(name)]
        groups.append(gloo(f"{name}/back") if codec.size >= _LARGE and not nccl else groups[0])
        self._headers_out = self._out = groups[rank]
        self._headers_in = self._in = groups[self._peer]
        if nccl:
            kind = dist.ProcessGroupNCCL
            stores = (dist.PrefixStore(f"{name}/{sender}", store) for sender in (0, 1))
            lanes = [kind(lane, rank, 2, kind.Options()) for lane in stores]
            self._out, self._in = lanes[rank], lanes[self._peer]
        self._threads = [
            threading.Thread(target=self._guarded, args=(loop,), daemon=True)
            for loop in (self._sending, self._receiving)
        ]

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def send(self, header: Tensor, payload: Tensor | None) -> None:
        with self._changed:
            self._queue.append((header, payload))
            self._changed.notify()

    def leave(self) -> None:
        with self._changed:
            self._leaving = True
            self._changed.notify()

    def join(self, ends: float) -> None:
        """The other end's goodbye shows that it has read everything from this one."""
        for thread in self._threads:
            thread.join(max(0.0, ends - time.monotonic()))

    def _guarded(self, loop: Callable[[], bool]) -> None:
        try:
            if self._nccl:
                torch.cuda.set_device(self._codec.device)
            while loop():
                pass
        except RuntimeError:
            self.broken = True
            self._mailbox.lost(self.other)
            self.leave()

    def _sending(self) -> bool:
        with self._changed:
            self._changed.wait_for(
                lambda: self._queue or self._leaving, self._mailbox.options.patience / 4
            )
            header, payload = self._queue.popleft() if self._queue else (None, None)
            length = (
                len(header) if header is not None else _GOODBYE if self._leaving else _HEARTBEAT
            )
        for group, part in (
            (self._headers_out, torch.tensor([length])),
            (self._headers_out, header),
            (self._out, payload),
        ):
            if part is not None:
                group.send([part], self._peer, 0).wait(_FOREVER)
        return length != _GOODBYE

    def _receiving(self) -> bool:
        length = int(self._receive(self._headers_in, torch.zeros(1, dtype=torch.int64)))
        if length == _GOODBYE:
            self._mailbox.lost(self.other)
            self.leave()
            return False
        self._mailbox.heard(self.other)
        if length == _HEARTBEAT:
            return True
        frame = self._receive(self._headers_in, torch.empty(length, dtype=torch.uint8))
        header = Header.FromString(frame.numpy().tobytes())
        if header.round <= self._mailbox.rounds:
            self._mailbox.wait_for_round(self.other, header.round)
        # Even a state that will be refused must be read, into a buffer of exactly its length.
        payload = self._receive(self._in, self._buffer(header.size)) if header.size else None

        def decode() -> Message:
            state = None if payload is None else self._codec.decode(payload)
            return Message(self.other, header.round, state, tuple(header.evidence))

        self._mailbox.accept(self.other, header.round, decode)
        return True

    def _buffer(self, size: int) -> Tensor:
        if size == self._codec.size and not self._nccl:
            return torch.from_numpy(self._receive_buffer.take())
        return torch.empty(
            size, dtype=torch.uint8, device=self._codec.device if self._nccl else "cpu"
        )

    def _receive(self, group: Any, into: Tensor) -> Tensor:
        group.recv([into], self._peer, 0).wait(_FOREVER)
        return into
