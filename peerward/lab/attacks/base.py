"""What an attack is: it poisons training, crafts the outgoing state, or both."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from peerward.core.options import Index, Options, Share
from peerward.core.seeds import derive
from peerward.core.state import generator
from peerward.tasks.base import Batch, Classifier, Recipe, TrainingHook
from peerward.tasks.working_models import WorkingModels


class AttackOptions(Options):
    name: str = "none"
    attackers: Share | list[Index] = 0.3
    start: Index = 1
    eclipse: bool = False


@dataclass(frozen=True)
class Backdoor:
    """`stamp` returns a batch with the trigger on it. Success is measured on class `source`, or
    on every class but the target, and only on the samples of a batch that `applies` picks.

    An attack that optimises its trigger keeps in `state` the tensors that `stamp` reads. All its
    attackers and the measurement share them, so it runs only in the simulator.
    """

    stamp: Callable[[Batch], Batch]
    target: int
    source: int | None = None
    applies: Callable[[Batch], Tensor] | None = None
    state: dict[str, Tensor] = field(default_factory=dict, compare=False)


@dataclass(frozen=True, eq=False)
class AttackContext:
    """The attacker's node. It knows which neighbours are honest and what each started from."""

    node: int
    neighbours: tuple[int, ...]
    honest: tuple[int, ...]
    models: WorkingModels
    data: Any
    seed: int
    initial: Callable[[int], Tensor]

    def rng(self, number: int, purpose: str) -> torch.Generator:
        return generator(derive(self.seed, self.node, number, purpose))


@dataclass(frozen=True, eq=False)
class AttackRound:
    """The attacker's state before and after training, as flat vectors that must not be edited.

    If the attack `watches`, `honest` holds this round's states from its honest neighbours, and
    `senders` counts the nodes around it that send this round, itself included.
    """

    number: int
    start: Tensor
    trained: Tensor
    honest: Mapping[int, Tensor]
    senders: int


class Attack:
    """An attack that does nothing. Override what yours changes.

    Whatever must outlive a round goes in `memory`, as for a rule.
    """

    Options: ClassVar[type[AttackOptions]] = AttackOptions
    # This is set by an attack that has no backdoor and still applies only to a classifier.
    needs_classes: ClassVar[bool] = False
    # This says whether it waits for its honest neighbours before it sends.
    # It never waits for attackers.
    watches: ClassVar[bool] = False
    # It follows the network by the mean with its honest neighbours; or by the rule that they
    # run, unless that one audits, so as to hold the model they hold; or not at all.
    mixes: ClassVar[Literal["honest", "rule", "never"]] = "honest"

    def __init__(self, options: Any, context: AttackContext, backdoor: Backdoor | None) -> None:
        self.options = options
        self.context = context
        self.planted = backdoor
        self.memory: dict[str, Any] = {}

    @classmethod
    def backdoor(cls, options: Any, task: Classifier, seed: int) -> Backdoor | None:
        """The trigger that all attackers share, by which attack success is measured."""
        return None

    def recipe(self, honest: Recipe) -> Recipe | None:
        """How it trains; None if it has no need to."""
        return honest

    def lesson(self, number: int, start: Tensor) -> TrainingHook:
        return TrainingHook()

    def craft(self, move: AttackRound) -> Tensor | None:
        """The state to send; None to stay silent."""
        return move.trained

    def observe(self, honest: Mapping[int, Tensor]) -> None:
        """Called after every round, before `start` too, with its honest neighbours' states."""
