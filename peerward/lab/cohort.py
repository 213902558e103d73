"""Gathers the simulator's nodes whose round of training can run as one batch."""

import time
from collections import defaultdict
from dataclasses import replace

import torch
from torch import Tensor

from peerward.core.randomness import seeded
from peerward.core.seeds import derive
from peerward.peer.node import Node
from peerward.tasks.base import Classification, Recipe, Samples, TrainingHook
from peerward.tasks.stacked import Learner, train_stacked
from peerward.tasks.tensors import TensorClassifier
from peerward.tasks.working_models import WorkingModels

# One batch of nodes takes at most about this many bytes. Larger models keep a GPU busy alone.
_MEMORY = 2 << 30
# A node's state is held as itself, stacked, as a gradient, and as Adam's two moments.
_COPIES = 5


class Cohort:
    """`add` takes a node's training if it can be batched, and `train` then does all of it."""

    def __init__(self, models: WorkingModels) -> None:
        self._models = models
        self._widths: dict[int, int] = {}
        self._waiting: dict[tuple[Recipe, int], list[tuple[Node, Learner]]] = defaultdict(list)

    def add(self, node: Node, learner: Learner, recipe: Recipe) -> bool:
        """A warm-up would give each node its own rate, and a batch of one needs special care."""
        fits = learner.hook.only_edits_batches and recipe.warmup is None and not recipe.autocast
        if not fits or min(len(learner.data), recipe.batch_size) < 2:
            return False
        if recipe.batch_size not in self._widths:
            self._widths[recipe.batch_size] = self._width(learner, recipe)
        if self._widths[recipe.batch_size] < 2:
            return False
        self._waiting[recipe, node.current.step].append((node, learner))
        return True

    def _width(self, learner: Learner, recipe: Recipe) -> int:
        """How many nodes fit in one batch. It is 0 if the model cannot be batched."""
        models, schema = self._models, self._models.schema
        is_plain = type(models.objective) is Classification and schema.is_uniform
        if (
            not (is_plain and isinstance(models.task, TensorClassifier))
            or schema.dtype.itemsize < 4
        ):
            return 0
        rows = torch.arange(recipe.batch_size) % len(learner.data)
        trial = replace(learner, data=learner.data[rows], hook=TrainingHook())
        with seeded(0, models.device):
            activations = self._activations(trial.data, learner.state.vector)
            width = _MEMORY // (activations + _COPIES * schema.nbytes)
            try:
                if width > 1:
                    train_stacked(models, [trial, trial], replace(recipe, epochs=1), 1)
            except Exception:  # vmap cannot run every model, such as one that branches on a value.
                return 0
        return width

    def _activations(self, batch: Samples, state: Tensor) -> int:
        """The bytes that a step keeps for its backward pass."""
        models, sizes = self._models, list[int]()
        assert models.objective is not None

        def count(saved: Tensor) -> Tensor:
            sizes.append(saved.nbytes)
            return saved.detach()

        with torch.autograd.graph.saved_tensors_hooks(count, lambda saved: saved):
            models.objective.loss(models.load(state), batch)
        return sum(sizes)

    def train(self) -> None:
        waiting, self._waiting = self._waiting, defaultdict(list)
        for (recipe, number), members in waiting.items():
            width = self._widths[recipe.batch_size]
            for at in range(0, len(members), width):
                self._train_batch(members[at : at + width], recipe, number)

    def _train_batch(
        self, members: list[tuple[Node, Learner]], recipe: Recipe, number: int
    ) -> None:
        nodes, learners = zip(*members, strict=True)
        began = time.perf_counter()
        with seeded(derive(learners[0].seed, "stacked"), self._models.device):
            results = train_stacked(self._models, learners, recipe, number)
        seconds = time.perf_counter() - began
        for node, (state, loss) in zip(nodes, results, strict=True):
            node.store.add_seconds("train", seconds / len(nodes))
            node.take_update(state, loss)
