"""The experiment trainer: a training loop around a peer, like a user's own, that also scores."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from peerward.core.seeds import derive
from peerward.core.signals import Stopped
from peerward.core.state import State
from peerward.lab.attacker import Attacker
from peerward.lab.attacks.base import Attack
from peerward.lab.evaluate import Scorer
from peerward.peer import Peer
from peerward.tasks.base import Data, OwnOptimizer, Recipe
from peerward.tasks.training import Optimiser, train


@dataclass(frozen=True, eq=False)
class Trainer:
    """`optimiser` is the one that is kept across rounds, if the task asks for that."""

    peer: Peer
    data: Data
    recipe: Recipe
    own_optimizer: OwnOptimizer
    optimiser: Optimiser | None
    takes_part: Callable[[int, int], bool]
    scorer: Scorer

    def run(self) -> None:
        """Runs every round that is left, and then closes the peer.

        After a failure the peer says no goodbye. Its neighbours would go on without it, and a run
        that is started again would then not reach the same bits.
        """
        self.peer.resend()
        try:
            while self.peer.round < self.recipe.rounds:
                for _ in self.steps():
                    pass
        except (Stopped, KeyboardInterrupt):
            self.peer.store.interrupt(self.peer.round)
            raise
        self.peer.close()

    def steps(self) -> Iterator[None]:
        """One round. It pauses before each wait, where the simulator turns to the other nodes."""
        peer = self.peer
        number = peer.begin_round()
        attack = peer.active if isinstance(peer, Attacker) else None
        recipe = attack.recipe(self.recipe) if attack else self.recipe
        if not self.takes_part(peer.id, number):
            peer.sit_out()
        elif recipe is not None:
            with peer.phase("train"):
                state, loss = self.train(number, recipe, attack)
            peer.take_update(state, loss=loss)
            del state
        yield from peer.steps(lambda: self._evaluate(number))

    def train(self, number: int, recipe: Recipe, attack: Attack | None) -> tuple[State, float]:
        """The peer's state after one round of training, and the loss."""
        peer, start, models = self.peer, self.peer.state, self.peer.spec.models
        assert models.objective is not None
        hook = attack.lesson(number, start.vector) if attack else peer.rule.lesson(number)
        model = models.load(start.vector, start.extras)
        # An attack that trains in its own way does not use the task's optimiser.
        own = self.own_optimizer if recipe == self.recipe else None
        optimiser = (own and self.optimiser) or Optimiser(model, recipe, own)
        seed = derive(peer.spec.seed, peer.id, number, "order")
        frozen = models.frozen_norms
        loss = train(
            models.objective, model, self.data, recipe, hook, number, seed, frozen, optimiser
        )
        return models.schema.read(model), loss

    def _evaluate(self, number: int) -> None:
        peer, last = self.peer, number == self.recipe.rounds
        honest = not isinstance(peer, Attacker)
        if last or (honest and number % self.scorer.options.every == 0):
            with peer.phase("evaluate"):
                model = peer.spec.models.load(peer.state.vector, peer.state.extras)
                peer.store.note("score", **self.scorer.score(model, whole=last and honest))
