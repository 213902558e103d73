"""The experiment trainer: a training loop around a node, like a user's own, that also scores."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn

from peerward.core.autocast import mixed_precision
from peerward.core.errors import Unfinished
from peerward.core.events import Scored
from peerward.core.seeds import derive
from peerward.core.signals import Stopped
from peerward.core.state import State
from peerward.lab.attacker import Attacker
from peerward.lab.attacks.base import Attack
from peerward.lab.cohort import Cohort
from peerward.lab.evaluate import Scorer
from peerward.peer.node import Node
from peerward.privacy.trainer import PrivateTrainer
from peerward.study.status import reportable
from peerward.tasks.base import Data, OwnOptimizer, Recipe, Samples, TrainingHook
from peerward.tasks.stacked import Learner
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

    def run(self) -> str | None:
        """Runs every round that is left, and then closes the node. Returns what is wrong, if it is
        a site that has not ended with the others' model.

        After a failure the node says no goodbye. Its neighbours would go on without it, and a run
        that is started again would then not reach the same bits.
        """
        self.node.resend()
        try:
            while not self.has_finished:
                self.run_round()
            failure = self._conclude()
        except (Stopped, KeyboardInterrupt, Unfinished):
            self.node.record_end(finished=False)
            raise
        self.close()
        return failure

    def _conclude(self) -> str | None:
        """A site does not know beforehand which round is its last, so it is scored here."""
        node = self.node
        node.return_to_best()
        if node.study and (node.study.closing or node.should_stop):
            self._score(whole=True)
        return node.conclude()

    @property
    def has_finished(self) -> bool:
        return self._has_trained and self.node.has_closed

    @property
    def _has_trained(self) -> bool:
        return self.node.finished.round >= self.recipe.rounds or self.node.should_stop

    def run_round(self) -> None:
        self.begin_and_train()
        self.node.send()
        self.mix_and_finish()

    def begin_and_train(self, cohort: Cohort | None = None) -> None:
        """If the `cohort` takes the training, the node has its update once that has trained."""
        node = self.node
        closes = self._has_trained
        if closes:
            node.return_to_best()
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
                hook = self.lesson(number, attack)
                if cohort and self._joins(cohort, number, recipe, hook):
                    return
                state, loss = self.train(number, recipe, hook)
            node.take_update(state, loss)

    def _joins(self, cohort: Cohort, number: int, recipe: Recipe, hook: TrainingHook) -> bool:
        if self.own_optimizer != OwnOptimizer() or not isinstance(self.data, Samples):
            return False
        learner = Learner(self.node.state, self.data, hook, self._seed(number))
        return cohort.add(self.node, learner, recipe)

    def _seed(self, number: int) -> int:
        return derive(self.node.spec.seed, self.node.id, number, "order")

    def lesson(self, number: int, attack: Attack | None) -> TrainingHook:
        if attack is None:
            return TrainingHook()
        return attack.lesson(number, self.node.spec.models.widened(self.node.state.vector))

    def mix_and_finish(self) -> None:
        with self.node.needs.explaining():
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

    def train(self, number: int, recipe: Recipe, hook: TrainingHook | None) -> tuple[State, float]:
        """The node's state after one round of training, and the loss."""
        models = self.node.spec.models
        assert models.objective is not None
        hook = hook or TrainingHook()
        model = self._loaded_model()
        # An attack that trains in its own way does not use the task's optimiser.
        own = self.own_optimizer if recipe == self.recipe else None
        optimiser = (own and self.optimiser) or Optimiser(model, recipe, own)
        seed, frozen = self._seed(number), models.frozen_norms
        loss = train(
            models.objective, model, self.data, recipe, hook, number, seed, frozen, optimiser
        )
        models.personal.take_from(model)
        return models.read(model), loss

    def _train_privately(self, private: PrivateTrainer, number: int) -> None:
        """The loss is not recorded, as no noise protects it."""
        node = self.node
        if not private.can_afford_a_round():
            node.sit_out()
            return
        with node.phase("train"):
            model = self._loaded_model()
            private.train(model, number)
        node.spec.models.personal.take_from(model)
        node.take_update(node.spec.models.read(model))

    def evaluate(self) -> None:
        """Scores the model if that is due. The last closing round is scored as the last round,
        whose score it replaces."""
        node, at = self.node, self.node.current
        if at.closing and (
            at.closing < node.spec.closing_rounds or (node.study and node.study.closing)
        ):
            return
        is_last = at.round == self.recipe.rounds
        is_honest = self.attacker is None
        if is_last or (is_honest and at.round % self.scorer.options.every == 0):
            self._score(whole=is_last and is_honest)

    def scores(self, whole: bool) -> dict[str, Any]:
        """The node's scores on the whole test set, or on a sample of it."""
        with mixed_precision(self.node.spec.models.device, self.recipe.autocast):
            return self.scorer.score(self._loaded_model(), whole)

    def _score(self, whole: bool) -> None:
        node = self.node
        with node.phase("evaluate"):
            scored = Scored(**self.scores(whole))
        node.store.note(scored)
        if node.study:
            accuracy = {} if scored.accuracy is None else {"accuracy": scored.accuracy}
            node.study.report(reportable(accuracy | scored.metrics), node.current)

    def _loaded_model(self) -> nn.Module:
        return self.node.spec.models.load(self.node.state.vector, self.node.state.extras)
