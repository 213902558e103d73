"""The points at which a training loop can take part in its node's round."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from peerward.core.state import State
from peerward.net.messages import Collected

if TYPE_CHECKING:
    from peerward.peer.node import Node


class Hook:
    """That of an honest node in an experiment, which adds nothing. An attack and a user's script
    each have their own."""

    # This is whether it is a failure if the node never gets a state.
    needs_states = True
    # This is whether the node is checkpointed before its first round.
    saves_first_state = True
    # This is whether it holds on to neighbours' states after their round.
    keeps_states = False

    def undo_training(self, start: State) -> Mapping[str, Any] | None:
        """Called when training has ended in NaN or the like, and the node goes back to `start`.
        Returns the kept objects' state from before, if that is not the last checkpoint's."""
        return None

    def outgoing(self, node: "Node") -> State | None:
        """What goes out in a round in which the node has a state to send."""
        return node.state

    def received(self, node: "Node", collected: Collected) -> None:
        """Called with the round's messages, before any is mixed."""

    def mixes(self, node: "Node") -> bool:
        return True

    def state_dict(self) -> dict[str, Any]:
        """Its own keys in the node's checkpoint."""
        return {}
