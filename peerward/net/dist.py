"""Point-to-point torch.distributed, for clusters whose processes are trusted to follow it.

Each edge has a gloo group of its own, since one failure breaks every link in a group. With nccl,
gloo still carries the headers, and states go from GPU to GPU through a `Communicator`.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache, partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from peerward.core.errors import RunError, listed
from peerward.core.refusal import Refused
from peerward.net.codec import Codec
from peerward.net.communicator import Communicator
from peerward.net.liveness import State
from peerward.net.mailbox import Mailbox
from peerward.net.messages import Collected, Form, Message
from peerward.net.peer_pb2 import Header
from peerward.net.transport import Transport

# A frame starts with the length of its header, or with one of these. Where there is a deadline, a
# heartbeat is a number below them, which tells the sender's round.
_HEARTBEAT, _GOODBYE = 0, -1
_GOODBYE_SECONDS = 1.0
_NCCL_SECONDS = 600.0
# The mailbox keeps the time. A timeout within gloo would close the link for good.
_FOREVER = timedelta(days=365)
# Within a group, "ready to receive" queues behind whatever is being sent, so the two directions
# take turns. From this size of state, each has a group of its own.
_LARGE = 1 << 24


class DistTransport(Transport):
    """With `nccl_world`, the number of ranks, states travel over nccl. With `fragile`, a broken
    link is an error, so that torchrun restarts every rank."""

    def __init__(
        self,
        node: int,
        neighbours: tuple[int, ...],
        codec: Codec,
        mailbox: Mailbox,
        store: dist.Store,
        nccl_world: int | None = None,
        fragile: bool = False,
    ) -> None:
        super().__init__(neighbours, codec, mailbox)
        self._fragile, options = fragile, mailbox.options
        self._nccl = None
        if nccl_world:
            # Only a rank that freezes in the middle of a transfer lets this time run out.
            timeout = timedelta(seconds=max(options.patience, _NCCL_SECONDS))
            self._nccl = Communicator(node, nccl_world, store, codec.device, timeout)
        self._edges = [
            _Edge(node, other, store, codec, mailbox, self._nccl) for other in sorted(neighbours)
        ]
        # Under torchrun every rank comes up or all restart. Elsewhere the rest go on without one.
        ends = time.monotonic() + (options.startup if fragile else options.patience)
        for edge in self._edges:
            while not edge.linked.wait(0.05) and time.monotonic() < ends and not edge.broken:
                if edge.other in mailbox.policy.in_state(State.DOWN):
                    break
            if not edge.linked.is_set():
                mailbox.lost(edge.other)

    def publish(self, message: Message) -> None:
        @cache
        def framed(whole: bool) -> tuple[Tensor, Tensor | None]:
            header, payload = Header(round=message.round, scores=message.scores), None
            if change := message.change:
                whole = whole or change.payload is None
                header.form, header.base = Form.COPY if whole else Form.CHANGE, change.base
                payload = torch.tensor(change.whole if whole else change.payload)
            elif message.state:
                payload = self.codec.encode(message.state)
            if payload is not None:
                header.size = len(payload)
                payload = payload.to(self.codec.device if self._nccl else "cpu")
            return torch.tensor(np.frombuffer(header.SerializeToString(), np.uint8)), payload

        for edge in self._edges:
            frame, payload = framed(edge.lacks_copy(message))
            edge.send(frame, payload)
            if payload is not None and not edge.broken:
                self._bytes_sent += len(payload)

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
            patient = flush and edge.other not in self.mailbox.policy.in_state(State.DOWN)
            edge.join(now + (self.mailbox.options.patience if patient else _GOODBYE_SECONDS))
        if self._nccl:
            self._nccl.close(_GOODBYE_SECONDS)


class _Edge:
    """Each links up in a thread of its own, so that a lost neighbour holds up no other edge."""

    def __init__(
        self,
        node: int,
        other: int,
        store: dist.Store,
        codec: Codec,
        mailbox: Mailbox,
        nccl: Communicator | None,
    ) -> None:
        self.other = other
        self.broken = False
        self.linked = threading.Event()
        self._codec, self._mailbox, self._nccl = codec, mailbox, nccl
        self._queue: deque[tuple[Tensor, Tensor | None]] = deque(maxlen=2)
        self._leaving = False
        self._in_sequence: bool | None = None
        self._changed = threading.Condition()
        self._rank, self._peer = int(node > other), int(node < other)
        # A store's client serves one waiting thread at a time, so each edge has its own.
        own = dist.PrefixStore(f"edge-{min(node, other)}-{max(node, other)}", store.clone())
        self._threads = [threading.Thread(target=self._link, args=(own,), daemon=True)]
        self._threads[0].start()

    def _link(self, store: dist.Store) -> None:
        timeout = timedelta(seconds=self._mailbox.options.startup)

        def gloo(name: str) -> Any:
            return dist.ProcessGroupGloo(dist.PrefixStore(name, store), self._rank, 2, timeout)

        with self._guarded():
            groups = [gloo("forth")]
            apart = self._codec.size >= _LARGE and not self._nccl
            groups.append(gloo("back") if apart else groups[0])
            self._out, self._in = groups[self._rank], groups[self._peer]
            receiver = threading.Thread(target=self._run, args=(self._receiving,), daemon=True)
            receiver.start()
            self._threads.append(receiver)
            self.linked.set()
            self._run(self._sending)

    def lacks_copy(self, message: Message) -> bool:
        """The other end takes every change that is sent. So its copy can differ only after a
        restart, or once a message has been dropped from the queue."""
        if self._in_sequence is None:
            self._in_sequence = message.round == 1
        self._in_sequence &= len(self._queue) != self._queue.maxlen
        lacks = bool(message.change) and not self._in_sequence
        self._in_sequence |= lacks
        return lacks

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

    def _run(self, step: Callable[[], bool]) -> None:
        with self._guarded(), self._mailbox.receiving():
            while step():
                pass

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError:
            self.broken = True
            self._mailbox.lost(self.other)
            self.leave()

    def _sending(self) -> bool:
        with self._changed:
            self._changed.wait_for(
                lambda: self._queue or self._leaving, self._mailbox.options.heartbeat
            )
            header, payload = self._queue.popleft() if self._queue else (None, None)
            beat = _GOODBYE - self._mailbox.round if self._mailbox.options.deadline else _HEARTBEAT
            length = len(header) if header is not None else _GOODBYE if self._leaving else beat
        self._send(torch.tensor([length]))
        if header is not None:
            self._send(header)
        if payload is not None:
            self._transfer(payload, sends=True)
        return length != _GOODBYE

    def _receiving(self) -> bool:
        length = int(self._receive(torch.zeros(1, dtype=torch.int64)))
        if length == _GOODBYE:
            self._mailbox.lost(self.other)
            self.leave()
            return False
        self._mailbox.heard(self.other, position=max(0, _GOODBYE - length))
        if length <= _HEARTBEAT:
            return True
        frame = self._receive(torch.empty(length, dtype=torch.uint8))
        header = Header.FromString(frame.numpy().tobytes())
        if header.round <= self._mailbox.rounds:
            self._mailbox.wait_for_round(self.other, header.round)
        # Even a state that will be refused must be read, into a buffer of exactly its length.
        payload = self._transfer(self._buffer(header.size), sends=False) if header.size else None
        self._mailbox.count_received(header.size)

        @cache
        def decode() -> Message:
            return self._codec.message(self.other, header, payload)

        if header.form != Form.STATE:
            # The copy advances even if the message is too late to be used.
            with suppress(Refused):
                decode()
        self._mailbox.accept(self.other, header.round, decode)
        return True

    def _buffer(self, size: int) -> Tensor:
        if self._nccl:
            return torch.empty(size, dtype=torch.uint8, device=self._codec.device)
        return self._codec.buffer(size)

    def _transfer(self, payload: Tensor, sends: bool) -> Tensor:
        if self._nccl:
            # The signals for each direction have a tag of their own, apart from the frames.
            tag = 1 + (self._rank if sends else self._peer)
            tell, hear = (partial(way, torch.zeros(1), tag) for way in (self._send, self._receive))
            self._nccl.transfer(payload, self.other, sends, tell, hear)
            return payload
        return self._send(payload) if sends else self._receive(payload)

    def _send(self, tensor: Tensor, tag: int = 0) -> Tensor:
        self._out.send([tensor], self._peer, tag).wait(_FOREVER)
        return tensor

    def _receive(self, into: Tensor, tag: int = 0) -> Tensor:
        self._in.recv([into], self._peer, tag).wait(_FOREVER)
        return into
