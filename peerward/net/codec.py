"""A state as raw little-endian bytes, and back. Nothing is parsed: the schema fixes the layout."""

from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from peerward.core.buffers import blank
from peerward.core.machine import CPU
from peerward.core.refusal import Refused
from peerward.core.state import Schema, State
from peerward.net.copies import Copies
from peerward.net.messages import Form, Message, NetworkOptions
from peerward.net.peer_pb2 import Header


class Codec:
    """States are held on `device`. A node has `copies` if its wire is compact."""

    def __init__(
        self,
        schema: Schema,
        options: NetworkOptions,
        device: torch.device,
        copies: Copies | None = None,
    ) -> None:
        self.schema, self.copies = schema, copies
        self.device = device
        self._limit = options.max_value
        # Each run of one dtype has its wire dtype, its span of the vector and that of the payload.
        self._runs: list[tuple[torch.dtype, slice, slice]] = []
        at = 0
        narrow = options.wire == "bf16"
        for dtype, run in groupby(schema.floats, lambda e: torch.bfloat16 if narrow else e.dtype):
            entries = list(run)
            span = slice(entries[0].span.start, entries[-1].span.stop)
            place = slice(at, at + (span.stop - span.start) * dtype.itemsize)
            self._runs.append((dtype, span, place))
            at = place.stop
        self._extras = slice(at, at + schema.extra_bytes)
        self.size = self._extras.stop
        self._plain = [dtype for dtype, _, _ in self._runs] == [schema.dtype]

    def encode(self, state: State) -> Tensor:
        """The payload, on the state's device. For a model of one dtype it is seldom a copy."""
        if (len(state.vector), len(state.extras)) != (self.schema.size, self.schema.extra_bytes):
            # An attack may craft a state of the wrong length. The receiver is left to refuse it.
            return torch.cat([state.vector.view(torch.uint8), state.extras])
        if self._plain and (whole := self._with_room_for_extras(state.vector)) is not None:
            whole[self._extras] = state.extras
            return whole
        parts = [state.vector[span].to(dtype).view(torch.uint8) for dtype, span, _ in self._runs]
        parts += [state.extras] if self.schema.extra_bytes else []
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def _with_room_for_extras(self, vector: Tensor) -> Tensor | None:
        """All the memory of a vector that `Schema.blank` has made, or that has been received."""
        if not vector.is_cpu or vector.storage_offset():
            return None
        whole = torch.empty(0, dtype=torch.uint8).set_(vector.untyped_storage())
        return whole if len(whole) == self.size else None

    def buffer(self, size: int) -> Tensor:
        """Host memory to receive a payload in."""
        is_state = size == self.size == self.schema.nbytes
        return (
            blank(size, torch.uint8, CPU)
            if is_state
            else torch.from_numpy(np.empty(size, np.uint8))
        )

    def check_size(self, size: int) -> None:
        if size != self.size:
            raise Refused("shape", f"a state of {size:,} bytes; this model's is {self.size:,}")

    def decode(self, payload: Tensor) -> State:
        self.check_size(len(payload))
        payload = payload.to(self.device)
        if self._plain:
            vector = payload[: self._extras.start].view(self.schema.dtype)
        else:
            vector = self.schema.blank(self.device)
            for dtype, span, place in self._runs:
                vector[span] = payload[place].view(dtype)
        return self.checked(vector, payload[self._extras].clone())

    def checked(self, vector: Tensor, extras: Tensor | None = None) -> State:
        """Compact links carry no extras, as a node always keeps its own."""
        if fault := self.schema.fault(vector, self._limit):
            raise Refused("values", fault)
        nothing = torch.empty(0, dtype=torch.uint8)
        return State(vector.to(self.device), nothing if extras is None else extras)

    def screen(self, sender: int, header: Header) -> None:
        """Raises unless the payload that this header announces is worth reading."""
        if header.form == Form.STATE:
            self.check_size(header.size)
        elif self.copies is None:
            raise Refused("shape", "a compact state, and this node's network.wire is not compact")
        else:
            self.copies.check(sender, header.form, header.size, header.base)

    def message(self, sender: int, header: Header, payload: Tensor | None) -> Message:
        state, is_copy = None, header.form != Form.STATE
        if payload is not None and not is_copy:
            state = self.decode(payload)
        elif payload is not None:
            self.screen(sender, header)
            assert self.copies is not None
            parts = header.form, header.base, payload.cpu()
            state = self.checked(self.copies.apply(sender, *parts))
        return Message(
            sender, header.round, state, is_copy=is_copy, scores=header.scores, is_sole=not is_copy
        )
