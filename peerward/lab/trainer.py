"""The experiment trainer: a training loop around a node, like a user's own, that also scores."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import nn

from peerward.core.events import Scored
from peerward.core.seeds import derive
from peerward.core.signals import Stopped
from peerward.core.state import State
from peerward.lab.attacker import Attacker
from peerward.lab.attacks.base import Attack
from peerward.lab.evaluate import Scorer
from peerward.peer.node import Node
from peerward.privacy.trainer import PrivateTrainer
from peerward.tasks.base import Data, OwnOptimizer, Recipe, TrainingHook
from peerward.tasks.training import Optimiser, train


@dataclass(frozen=True, eq=False)
class Trainer:
    """`optimiser` is the one that is kept across rounds, if the task asks for that."""

    node: Node
    data: Data
    recipe: Recipe
    own_optimizer: OwnOptimizer
    optimiser: Optimiser | None
    takes_part: Callable[[int, int], bool]
    scorer: Scorer
    private: PrivateTrainer | None = None

    @property
    def attacker(self) -> Attacker | None:
        return self.node.hook if isinstance(self.node.hook, Attacker) else None

    def run(self) -> None:
        """Runs every round that is left, and then closes the node.

        After a failure the node says no goodbye. Its neighbours would go on without it, and a run
        that is started again would then not reach the same bits.
        """
        self.node.resend()
        try:
            while not self.has_finished:
                self.run_round()
        except (Stopped, KeyboardInterrupt):
            self.node.record_end(finished=False)
            raise
        self.close()

    @property
    def has_finished(self) -> bool:
        finished, spec = self.node.finished, self.node.spec
        return finished.round >= self.recipe.rounds and finished.closing >= spec.closing_rounds

    def run_round(self) -> None:
        self.begin_and_train()
        self.node.send()
        self.mix_and_finish()

    def begin_and_train(self) -> None:
        node = self.node
        closes = node.finished.round >= self.recipe.rounds
        if closes:
            node.begin_closing_round()
        else:
            node.begin_round()
        number = node.current.step
        attack = self.attacker.active(node) if self.attacker else None
        recipe = attack.recipe(self.recipe) if attack else self.recipe
        if closes and not attack:  # Nothing makes an attacker stop training.
            return
        if not self.takes_part(node.id, number):
            node.sit_out()
        elif self.private:
            self._train_privately(self.private, number)
        elif recipe is not None:
            with node.phase("train"):
                state, loss = self.train(number, recipe, attack)
            node.take_update(state, loss)

    def mix_and_finish(self) -> None:
        self.node.receive_and_mix()
        self.evaluate()
        self.node.finish_round()

    def close(self) -> None:
        node = self.node
        try:
            node.store.save_model(self._loaded_model())
            node.record_end(finished=True)
        finally:
            node.leave()

    def train(self, number: int, recipe: Recipe, attack: Attack | None) -> tuple[State, float]:
        """The node's state after one round of training, and the loss."""
        node, models = self.node, self.node.spec.models
        assert models.objective is not None
        hook = attack.lesson(number, node.state.vector) if attack else TrainingHook()
        model = self._loaded_model()
        # An attack that trains in its own way does not use the task's optimiser.
        own = self.own_optimizer if recipe == self.recipe else None
        optimiser = (own and self.optimiser) or Optimiser(model, recipe, own)
        seed = derive(node.spec.seed, node.id, number, "order")
        frozen = models.frozen_norms
        loss = train(
            models.objective, model, self.data, recipe, hook, number, seed, frozen, optimiser
        )
        return models.schema.read(model), loss

    def _train_privately(self, private: PrivateTrainer, number: int) -> None:
        """The loss is not recorded, as no noise protects it."""
        node = self.node
        if not private.can_afford_a_round():
            node.sit_out()
            return
        with node.phase("train"):
            model = self._loaded_model()
            private.train(model, number)
        node.take_update(node.schema.read(model))

    def evaluate(self) -> None:
        """Scores the model if that is due. The last closing round is scored as the last round,
        whose score it replaces."""
        node, at = self.node, self.node.current
        if 0 < at.closing < node.spec.closing_rounds:
            return
        is_last = at.round == self.recipe.rounds
        is_honest = self.attacker is None
        if is_last or (is_honest and at.round % self.scorer.options.every == 0):
            with node.phase("evaluate"):
                scores = self.scorer.score(self._loaded_model(), whole=is_last and is_honest)
            node.store.note(Scored(**scores))

    def _loaded_model(self) -> nn.Module:
        return self.node.spec.models.load(self.node.state.vector, self.node.state.extras)
