"""The copies behind `network.wire: compact`.

A node and its neighbours hold the same running copy of its state. The node sends the rounded
difference from that copy, so what one round drops, a later one sends. A copy is replaced and never
edited, since a link may still be sending it.
"""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from peerward.core.machine import CPU
from peerward.core.refusal import Refused
from peerward.core.state import Schema
from peerward.net import quantiser
from peerward.net.messages import Change, Form


@dataclass(frozen=True, eq=False)
class _Copy:
    tensor: Tensor

    @cached_property
    def checksum(self) -> int:
        return xxhash.xxh3_64_intdigest(_bytes_of(self.tensor).data)


def _bytes_of(values: Tensor) -> np.ndarray:
    return values.view(torch.uint8).numpy()


class Copies:
    """Every copy starts as `first`, which costs nothing where all start from one model. They are
    in host memory, in the dtype of a state."""

    def __init__(self, schema: Schema, first: Tensor, neighbours: Collection[int]) -> None:
        self._schema, self._own, self._restarts = schema, _Copy(first.cpu()), False
        self._theirs = dict.fromkeys(neighbours, self._own)
        # Running statistics are in the units of the data, so the weights' step would not suit them.
        spans = [torch.arange(e.span.start, e.span.stop) for e in schema.statistics]
        self._exact = torch.cat([torch.empty(0, dtype=torch.int64), *spans])
        self._exact_bytes = len(self._exact) * schema.dtype.itemsize

    @property
    def tensors(self) -> list[Tensor]:
        return [copy.tensor for copy in (self._own, *list(self._theirs.values()))]

    @property
    def own(self) -> Tensor:
        """All that the neighbours have been told of this node's state."""
        return self._own.tensor

    def restart(self) -> None:
        """The next state is too far from the copy for a change to carry it, and goes whole."""
        self._restarts = True

    def advance(self, vector: Tensor) -> Change:
        target, base = vector.cpu(), self._own
        if self._restarts:
            self._own, self._restarts = _Copy(target), False
            return self.whole()
        start, values, statistics = base.tensor, self._schema.blank(CPU), target[self._exact]
        if len(statistics):
            start = values.copy_(start)
            start[self._exact] = statistics
        change = quantiser.encode(target, start, values)
        values[self._exact] = statistics
        self._own = _Copy(values)
        payload = np.frombuffer(_bytes_of(statistics).tobytes() + change, np.uint8)
        return Change(values, payload, base.checksum)

    def whole(self) -> Change:
        return Change(self._own.tensor)

    def check(self, sender: int, form: int, size: int, base: int) -> None:
        """Raises unless a payload with this header could be applied."""
        whole = self._own.tensor.nbytes
        most = quantiser.largest_size(self._schema.size) + self._exact_bytes
        if not ((form == Form.COPY and size == whole) or (form == Form.CHANGE and size <= most)):
            raise Refused("shape", f"a compact state of {size:,} bytes does not fit this model")
        held = self._theirs.get(sender)
        if form == Form.CHANGE and (held is None or held.checksum != base):
            raise Refused("copy", "its change is to another copy, so the whole one is asked for")

    def apply(self, sender: int, form: int, base: int, payload: Tensor) -> Tensor:
        """The sender's new copy. It advances whatever becomes of the state."""
        self.check(sender, form, len(payload), base)
        if form == Form.COPY:
            values = payload.view(self._schema.dtype)
        else:
            values, split = self._schema.blank(CPU), self._exact_bytes
            quantiser.decode(payload[split:].numpy().data, self._theirs[sender].tensor, values)
            values[self._exact] = payload[:split].view(values.dtype)
        copy = self._theirs[sender] = _Copy(values)
        return copy.tensor

    def keep_only(self, neighbours: Collection[int]) -> None:
        for node in self._theirs.keys() - set(neighbours):
            del self._theirs[node]

    def state_dict(self) -> dict[str, Any]:
        theirs = {str(node): copy.tensor for node, copy in list(self._theirs.items())}
        return {"own": self._own.tensor, "theirs": theirs, "restarts": self._restarts}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._own, self._restarts = _Copy(saved["own"].cpu()), saved["restarts"]
        self._theirs = {int(node): _Copy(vector.cpu()) for node, vector in saved["theirs"].items()}
