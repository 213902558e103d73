"""What a training loop gives to start a node."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from peerward.core.events import Changed
from peerward.core.state import State
from peerward.defences.base import NodeContext, Rule
from peerward.net.messages import NetworkOptions
from peerward.runs.kept import Kept
from peerward.study.board import Board
from peerward.study.membership import Membership
from peerward.study.options import StudyOptions
from peerward.tasks.working_models import WorkingModels


@dataclass(frozen=True, eq=False)
class StudySpec:
    """What a site or a script adds to a node of an experiment.

    `rounds` are the planned ones, where that is known. `alone` gives the scores of the same recipe
    without neighbours. `world` is the number of ranks where torchrun's ranks are the peers, and
    `swap` then swaps statuses among them.
    """

    options: StudyOptions
    membership: Membership | None = None
    is_private: bool = False
    # This is whether it is linked to other sites over gRPC.
    is_site: bool = False
    rounds: int | None = None
    alone: Callable[[], Mapping[str, float]] = dict
    world: int = 0
    swap: Callable[[Board], None] = lambda _: None
    clock: Callable[[], float] = time.time


@dataclass(frozen=True, eq=False)
class NodeSpec:
    """All that makes a node, whoever starts it. `rule` takes the node's secret."""

    id: int
    neighbours: tuple[int, ...]
    role: str
    models: WorkingModels
    # This is a function, so that a first state that nothing else holds is freed after a round.
    first_state: Callable[[], State]
    rule: Callable[[str], tuple[Rule, NodeContext]]
    secret: str
    seed: int
    network: NetworkOptions
    last_round: int
    kept: Kept = field(default_factory=Kept)
    description: Mapping[str, Any] = field(default_factory=dict)
    closing_rounds: int = 0
    # These are the nodes' data sizes, from the site's own file.
    weights: Mapping[int, float] = field(default_factory=dict)
    # This is whether the neighbours start from the same state.
    same_start: bool = True
    # This is whether an experiment draws the nodes that send in each round.
    take_turns: bool = False
    study: StudySpec | None = None
    # These settings differ from those with which the run was last started.
    changes: Sequence[Changed] = ()
