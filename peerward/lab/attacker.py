"""The hook through which a node sends what its attack crafts."""

from collections.abc import Callable
from typing import Any

from peerward.core.blocks import as_state
from peerward.core.state import State
from peerward.lab.attacks.base import Attack, AttackRound
from peerward.net.messages import Collected
from peerward.peer.hook import Hook
from peerward.peer.node import Node
from peerward.tasks.batches import to_device


class Attacker(Hook):
    """`takes_part(node, round)` is the draw of the nodes that send in a round. `saved` is the
    node's checkpoint, if it has one."""

    needs_states = False
    keeps_states = True

    def __init__(
        self, attack: Attack, takes_part: Callable[[int, int], bool], saved: dict[str, Any] | None
    ) -> None:
        self.attack = attack
        self._honest = attack.context.honest
        self._takes_part = takes_part
        self._widened = attack.context.models.widened
        if saved:
            device = attack.context.models.device
            attack.memory = to_device(saved["node"]["attack"], device)
            if attack.planted:
                attack.planted.state.update(to_device(saved["node"]["trigger"], device))

    def active(self, node: Node) -> Attack | None:
        """The attack, from the round in which it starts."""
        return self.attack if node.current.round >= self.attack.options.start else None

    def watches(self, node: Node) -> bool:
        """Whether it waits for its honest neighbours' states before it sends its own."""
        return bool(self.active(node) and self.attack.watches and self._honest)

    def outgoing(self, node: Node) -> State | None:
        if not self.active(node):
            return node.state
        heard = node.collect(self._honest).vectors if self.watches(node) else {}
        number, own = node.current.round, node.state
        senders = sum(self._takes_part(each, number) for each in (node.id, *node.neighbours))
        start, trained = self._widened(node.start.vector), self._widened(own.vector)
        heard = {sender: self._widened(state) for sender, state in heard.items()}
        move = AttackRound(number, start, trained, heard, senders)
        with node.phase("attack"), node.spec.models.auditing():
            crafted = self.attack.craft(move)
        if crafted is None:
            node.sit_out()
            return None
        outgoing = State(as_state(crafted, own.vector, number), own.extras)
        if outgoing.vector.shape == own.vector.shape and not node.schema.fault(outgoing.vector):
            node.state = outgoing
        return outgoing

    def received(self, node: Node, collected: Collected) -> None:
        arrived = collected.vectors
        self.attack.observe(
            {each: self._widened(arrived[each]) for each in self._honest if each in arrived}
        )

    def mixes(self, node: Node) -> bool:
        return not (self.active(node) and self.attack.mixes == "never")

    def state_dict(self) -> dict[str, Any]:
        saved: dict[str, Any] = {"attack": self.attack.memory}
        if self.attack.planted and self.attack.planted.state:
            saved["trigger"] = self.attack.planted.state
        return saved
