"""A peer that sends what its attack crafts."""

from collections.abc import Callable, Iterator
from typing import Any

from peerward.core.state import State
from peerward.defences.mixing import as_state
from peerward.lab.attacks.base import Attack, AttackContext, AttackRound
from peerward.net.messages import Collected
from peerward.peer import Peer, PeerSpec, vectors_of
from peerward.runs.store import Store


class Attacker(Peer):
    """`takes_part(node, round)` is the draw of the nodes that send in a round."""

    def __init__(
        self,
        attack: Attack,
        attack_context: AttackContext,
        takes_part: Callable[[int, int], bool],
        spec: PeerSpec,
        store: Store,
        saved: dict[str, Any] | None,
    ) -> None:
        super().__init__(spec, store, saved)
        self.attack, self._honest, self._takes_part = attack, attack_context.honest, takes_part
        if saved:
            attack.memory = saved["node"]["attack"]
            if attack.planted:
                attack.planted.state.update(saved["node"]["trigger"])

    @property
    def active(self) -> Attack | None:
        """The attack, from the round in which it starts."""
        return self.attack if self._number >= self.attack.options.start else None

    def _send(self) -> Iterator[None]:
        attack = self.active
        if attack is None or not self._sends:
            yield from super()._send()
        elif attack.watches and self._honest:
            # Honest nodes send before the first pause, so their states are here after it.
            yield
            self._craft(attack, self._collect(self._honest))
            yield
        else:
            self._craft(attack, Collected())
            yield
            yield

    def expects_to_mix(self) -> bool:
        return False

    def _craft(self, attack: Attack, heard: Collected) -> None:
        senders = sum(self._takes_part(n, self._number) for n in (self.id, *self.neighbours))
        own = self.state
        move = AttackRound(self._number, self._start.vector, own.vector, vectors_of(heard), senders)
        with self.phase("attack"), self.spec.models.auditing():
            crafted = attack.craft(move)
        outgoing = None if crafted is None else State(as_state(crafted, own.vector), own.extras)
        fits = outgoing and outgoing.vector.shape == own.vector.shape
        if outgoing and fits and not self.schema.fault(outgoing.vector):
            self.state = outgoing
        self._counted = outgoing is not None
        self._publish(outgoing)

    def _mix(self, collected: Collected) -> None:
        arrived = vectors_of(collected)
        self.attack.observe({node: arrived[node] for node in self._honest if node in arrived})
        if not (self.active and self.active.mixes == "never"):
            super()._mix(collected)

    def snapshot(self, number: int, rounds_done: int) -> dict[str, Any]:
        snapshot = super().snapshot(number, rounds_done)
        snapshot["node"]["attack"] = self.attack.memory
        if self.attack.planted and self.attack.planted.state:
            snapshot["node"]["trigger"] = self.attack.planted.state
        return snapshot
