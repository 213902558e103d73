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

from peerward.core.refusal import Refused
from peerward.core.state import Schema
from peerward.net import quantiser
from peerward.net.messages import Change, Form


@dataclass(frozen=True, eq=False)
class _Copy:
    values: np.ndarray

    @cached_property
    def checksum(self) -> int:
        return xxhash.xxh3_64_intdigest(self.values.data)

    @cached_property
    def tensor(self) -> Tensor:
        return torch.from_numpy(self.values)


def _copy_of(vector: Tensor) -> _Copy:
    return _Copy(vector.cpu().numpy())


class Copies:
    """Every copy starts as `first`, which costs nothing where all start from one model."""

    def __init__(self, schema: Schema, first: Tensor, neighbours: Collection[int]) -> None:
        self._schema, self._own, self._restarts = schema, _copy_of(first), False
        self._theirs = dict.fromkeys(neighbours, self._own)
        # Running statistics are in the units of the data, so the weights' step would not suit them.
        spans = [np.arange(e.span.start, e.span.stop) for e in schema.statistics]
        self._exact = np.concatenate([np.empty(0, np.intp), *spans])
        self._dtype = self._own.values.dtype

    def restart(self) -> None:
        """The next state is too far from the copy for a change to carry it, and goes whole."""
        self._restarts = True

    def advance(self, vector: Tensor) -> Change:
        target, base = vector.cpu().numpy(), self._own
        if self._restarts:
            self._own, self._restarts = _Copy(target), False
            return self.whole()
        start = base.values
        if len(self._exact):
            start = start.copy()
            start[self._exact] = target[self._exact]
        change, values = quantiser.encode(target, start)
        values[self._exact] = target[self._exact]
        self._own = _Copy(values)
        payload = np.frombuffer(values[self._exact].tobytes() + change, np.uint8)
        return Change(self._own.tensor, payload, base.checksum)

    def whole(self) -> Change:
        return Change(self._own.tensor)

    def residual(self, vector: Tensor) -> Tensor:
        """What the neighbours have not been told of this node's state."""
        return vector - self._own.tensor.to(vector.device)

    def check(self, sender: int, form: int, size: int, base: int) -> None:
        """Raises unless a payload with this header could be applied."""
        whole = self._own.values.nbytes
        most = quantiser.largest_size(self._schema.size) + len(self._exact) * self._dtype.itemsize
        if not ((form == Form.COPY and size == whole) or (form == Form.CHANGE and size <= most)):
            raise Refused("shape", f"a compact state of {size:,} bytes does not fit this model")
        held = self._theirs.get(sender)
        if form == Form.CHANGE and (held is None or held.checksum != base):
            raise Refused("copy", "its change is to another copy, so the whole one is asked for")

    def apply(self, sender: int, form: int, base: int, payload: np.ndarray) -> Tensor:
        """The sender's new copy. It advances whatever becomes of the state."""
        self.check(sender, form, len(payload), base)
        if form == Form.COPY:
            values = payload.view(self._dtype)
        else:
            split = len(self._exact) * self._dtype.itemsize
            values = quantiser.decode(payload[split:].data, self._theirs[sender].values)
            values[self._exact] = payload[:split].view(self._dtype)
        copy = self._theirs[sender] = _Copy(values)
        return copy.tensor

    def keep_only(self, neighbours: Collection[int]) -> None:
        for node in self._theirs.keys() - set(neighbours):
            del self._theirs[node]

    def state_dict(self) -> dict[str, Any]:
        theirs = {str(node): copy.tensor for node, copy in list(self._theirs.items())}
        return {"own": self._own.tensor, "theirs": theirs, "restarts": self._restarts}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._own, self._restarts = _copy_of(saved["own"]), saved["restarts"]
        self._theirs = {int(node): _copy_of(vector) for node, vector in saved["theirs"].items()}
