"""What a user's script adds to its node's round."""

from collections.abc import Mapping
from typing import Any

from peerward.core.errors import InputError
from peerward.core.state import State
from peerward.joining.live_model import LiveModel
from peerward.joining.resumption import Resumption
from peerward.net.messages import Collected
from peerward.peer.hook import Hook
from peerward.peer.node import Node
from peerward.tasks.batches import map_tensors


class ScriptHook(Hook):
    """`first_kept` is the kept objects' state before the first round, which has no checkpoint to go
    back to. `was_undone` is whether the last round's training was."""

    # A script that was refused for its first model must not get that model back when it is
    # corrected and started again.
    saves_first_state = False

    def __init__(
        self, model: LiveModel, resumption: Resumption, first_kept: Mapping[str, Any]
    ) -> None:
        self.model = model
        self.resumption = resumption
        self.first_kept = map_tensors(lambda _, tensor: tensor.to("cpu", copy=True), first_kept)
        self.was_undone = False

    def undo_training(self, start: State) -> Mapping[str, Any]:
        self.model.undo_training(start)
        self.was_undone = True
        return self.first_kept

    def received(self, node: Node, collected: Collected) -> None:
        if holds_to_first_model(node):
            require_agreement(node, everyone=False)

    def state_dict(self) -> dict[str, Any]:
        return {"script": self.resumption.state_dict()}


def holds_to_first_model(node: Node) -> bool:
    """Whether it is a site that must have the same first model as its neighbours."""
    over_grpc = hasattr(node.transport, "agreement")
    return over_grpc and not node.finished.round and node.expects_to_mix


def require_agreement(node: Node, everyone: bool) -> None:
    """Raises if no neighbour agrees. Without `everyone`, those that have not answered count as not
    agreeing."""
    agreement = node.transport.agreement  # type: ignore[attr-defined]
    differences = dict(agreement.differences)
    enough = len(differences) >= (len(node.neighbours) if everyone else 1)
    if enough and not agreement.agreed - differences.keys():
        raise InputError(
            f"No neighbour agrees with node {node.id}: {differences[min(differences)]}. "
            "Every site must start from the same model, in the same consortium."
        )
