"""What a training loop gives to start a node."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from peerward.core.state import State
from peerward.defences.base import NodeContext, Rule
from peerward.net.messages import NetworkOptions
from peerward.runs.kept import Kept
from peerward.tasks.working_models import WorkingModels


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
