"""What a rule is, and all that it may see: its node's data and its neighbours' messages."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean
from typing import Annotated, Any, ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor

from peerward.core.blocks import NO_ROOM, Room
from peerward.core.options import Index, Options, Share
from peerward.core.seeds import derive
from peerward.core.state import generator
from peerward.core.verdict import Verdict
from peerward.tasks.base import Recipe
from peerward.tasks.working_models import WorkingModels


class RuleOptions(Options):
    """Keys that every rule takes, so that one file serves when only the name changes."""

    name: str = "ward"
    defenders: Share | list[Index] = 0.2
    placement: Literal["topology", "random"] = "topology"
    beta: Annotated[float, Field(ge=0, lt=1)] = 0.2
    f: Index | None = None
    on_unmet: Literal["refuse", "fallback", "force"] = "refuse"
    cache: bool = False


@dataclass(frozen=True, eq=False)
class NodeContext:
    """The node that a rule runs on. `defenders` are those of it and its neighbours that audit."""

    node: int
    neighbours: tuple[int, ...]
    defenders: frozenset[int]
    recipe: Recipe
    models: WorkingModels
    read_data: Callable[[], Any]
    secret: str
    # These are the nodes' data sizes, from the roster or the site's own file, or else empty.
    weights: Mapping[int, float] = field(default_factory=dict)

    @cached_property
    def data(self) -> Any:
        """The node's own data: `Samples` for a classifier, and otherwise a list of batches.

        It is read when first asked for, as most rules never look at it.
        """
        return self.read_data()

    def weight(self, node: int) -> float:
        """A node's data size over the mean size. One that is not listed counts as the mean."""
        if node not in self.weights:
            return 1.0
        return self.weights[node] / fmean(self.weights.values())

    def seed(self, number: int, purpose: str) -> int:
        return derive(self.secret, number, purpose)

    def rng(self, number: int, purpose: str) -> torch.Generator:
        return generator(self.seed(number, purpose))


@dataclass(frozen=True, eq=False)
class Round:
    """One round's states, as flat vectors that must not be edited.

    `start` and `own` are the node's state before and after training; they are the same unless
    `trained`. Its own state is an input only if `counted`: not when the node sat the round out,
    nor while it catches up. A `newcomer` has joined late, and its state has yet to learn the task.
    `room` is for the built-in rules.
    """

    number: int
    start: Tensor
    own: Tensor
    inbox: Mapping[int, Tensor]
    counted: bool = True
    trained: bool = True
    newcomer: bool = False
    room: Room = NO_ROOM


@dataclass(frozen=True, eq=False)
class Decision:
    """The node's new state. `notes` become events, each as (kind, data)."""

    vector: Tensor
    verdicts: Mapping[int, Verdict] = field(default_factory=dict)
    notes: list[tuple[str, dict[str, Any]]] = field(default_factory=list)


class Rule:
    """Mixes a node's state with its neighbours'.

    Whatever must outlive a round goes in `memory`, which is checkpointed: tensors, and JSON
    values with text keys, nested freely.
    """

    Options: ClassVar[type[RuleOptions]] = RuleOptions
    # Which honest nodes audit, and so are called defenders.
    audits: ClassVar[Literal["none", "placed", "all"]] = "none"
    # Whether the launcher must keep attackers' states from it. Only a reference asks for that.
    honest_only: ClassVar[bool] = False
    # Whether it mixes by the nodes' data sizes, where those are given.
    uses_weights: ClassVar[bool] = False
    # Whether it remembers findings itself. If not, a neighbour that it refuses in the last round
    # is kept out of the closing rounds.
    keeps_evidence: ClassVar[bool] = False
    # Whether it takes states as they are held: in the model's dtype, and perhaps in host memory.
    # If not, it gets each in float32 or wider, on the model's device.
    takes_held_states: ClassVar[bool] = False

    def __init__(self, options: Any, context: NodeContext) -> None:
        self.options = options
        self.context = context
        self.memory: dict[str, Any] = {}

    @classmethod
    def require_fit(cls, models: WorkingModels, sample: Any) -> None:
        """Raises InputError, before any training, if the rule cannot work on this task."""

    def checks(self) -> str:
        """What the rule looks for at this node, as a phrase for the user."""
        return "none that use this node's data"

    def mix(self, view: Round) -> Decision:
        raise NotImplementedError

    @classmethod
    def nominal(
        cls, options: Any, node: int, neighbours: tuple[int, ...], defenders: frozenset[int]
    ) -> dict[int, float]:
        """The node's weights if it refused nobody, for the diffusion model."""
        return dict.fromkeys((node, *neighbours), 1 / (len(neighbours) + 1))
