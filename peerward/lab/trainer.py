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
from peerward.privacy.trainer import PrivateTrainer
from peerward.tasks.base import Data, OwnOptimizer, Recipe, TrainingHook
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
    private: PrivateTrainer | None = None

    def run(self) -> None:
        """Runs every round that is left, and then closes the peer.

        After a failure the peer says no goodbye. Its neighbours would go on without it, and a run
        that is started again would then not reach the same bits.
        """
        self.peer.resend()
        try:
            while not self.has_finished:
                for _ in self.steps():
                    pass
        except (Stopped, KeyboardInterrupt):
            self.peer.store.interrupt(self.peer.round)
            raise
        self.peer.close()

    @property
    def has_finished(self) -> bool:
        peer = self.peer
        return peer.round >= self.recipe.rounds and peer.closing_done >= peer.spec.closing_rounds

    def steps(self) -> Iterator[None]:
        """One round. It pauses before each wait, where the simulator turns to the other nodes."""
        peer, closes = self.peer, self.peer.round >= self.recipe.rounds
        number = peer.begin_closing_round() if closes else peer.begin_round()
        attack = peer.active if isinstance(peer, Attacker) else None
        recipe = attack.recipe(self.recipe) if attack else self.recipe
        if closes and not attack:  # Nothing makes an attacker stop training.
            pass
        elif not self.takes_part(peer.id, number):
            peer.sit_out()
        elif self.private:
            self._train_privately(self.private, number)
        elif recipe is not None:
            with peer.phase("train"):
                state, loss = self.train(number, recipe, attack)
            peer.take_update(state, loss=loss)
            del state
        yield from peer.steps(lambda: self._evaluate(peer.store.round, number))

    def train(self, number: int, recipe: Recipe, attack: Attack | None) -> tuple[State, float]:
        """The peer's state after one round of training, and the loss."""
        peer, start, models = self.peer, self.peer.state, self.peer.spec.models
        assert models.objective is not None
        hook = attack.lesson(number, start.vector) if attack else TrainingHook()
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

    def _train_privately(self, private: PrivateTrainer, number: int) -> None:
        """The loss is not recorded, as no noise protects it."""
        peer, start = self.peer, self.peer.state
        if not private.can_afford_a_round():
            peer.sit_out()
            return
        with peer.phase("train"):
            model = peer.spec.models.load(start.vector, start.extras)
            private.train(model, number)
        peer.take_update(peer.schema.read(model))

    def _evaluate(self, number: int, with_closing: int) -> None:
        """The last closing round is scored as the last round, whose score it replaces."""
        peer, last = self.peer, number == self.recipe.rounds
        if self.recipe.rounds < with_closing < self.recipe.rounds + peer.spec.closing_rounds:
            return
        honest = not isinstance(peer, Attacker)
        if last or (honest and number % self.scorer.options.every == 0):
            with peer.phase("evaluate"):
                model = peer.spec.models.load(peer.state.vector, peer.state.extras)
                peer.store.note("score", **self.scorer.score(model, whole=last and honest))
