"""What a node's neighbours see of its state, where the wire carries less than all of it."""

import torch
from torch import Tensor

from peerward.core.blocks import Room, weighted_sum
from peerward.core.rounding import dropped_by_wire
from peerward.core.state import State
from peerward.net.copies import Copies
from peerward.net.messages import Collected, Message
from peerward.peer.spec import NodeSpec

# Keeping all that rounding has dropped, as CHOCO-SGD does, feeds back as much error as each change
# removes. On a dense graph the nodes then stay several updates apart.
_RESIDUAL_KEPT = 0.5


class Wire:
    """`copies` are those of the compact links. It `rounds` if it has fewer bits than a state."""

    def __init__(self, spec: NodeSpec, first: State) -> None:
        self._schema = spec.models.schema
        self._network = spec.network
        self.rounds = spec.network.wire == "bf16" and self._schema.dtype != torch.bfloat16
        self.copies: Copies | None = None
        if spec.network.wire == "compact":
            self.copies = Copies(self._schema, first.vector, spec.neighbours)
            if not spec.same_start:
                self.copies.restart()

    def message(self, sender: int, number: int, state: State | None, is_exact: bool) -> Message:
        """The message that carries the state. It brings the node's own copy up to date."""
        change = None
        if self.copies and state and not is_exact and self._is_valid(state.vector):
            change = self.copies.advance(state.vector)
        return Message(sender, number, state, change)

    def _is_valid(self, vector: Tensor) -> bool:
        """An attack may craft what no change can carry. That goes as it is, to be refused."""
        if vector.shape != (self._schema.size,):
            return False
        return not self._schema.fault(vector, self._network.max_value)

    def dropped(self, own: Tensor, collected: Collected) -> Tensor | None:
        """What the neighbours were not told of the node's state. It is kept out of the mix and
        added to its result, so a later round sends it. A compact link has a residual of its own."""
        is_rounded = any(m.state and not m.is_copy for m in collected.messages.values())
        return dropped_by_wire(self._schema, own) if self.rounds and is_rounded else None

    def with_residual(self, own: Tensor, collected: Collected, seed: int) -> dict[int, Tensor]:
        """The neighbours' states. Over a compact link, that is the neighbour's copy plus a share
        of what the node's copy lacks, which a later change can then send."""
        states = collected.vectors
        copied = [node for node in states if collected.messages[node].is_copy]
        if copied and self.copies:
            told, shares = self.copies.own.to(own.device), [_RESIDUAL_KEPT, -_RESIDUAL_KEPT, 1]
            for node in copied:
                room = Room(seed, self._schema.blank(own.device))
                states[node] = weighted_sum([own, told, states[node]], shares, room)
        return states
