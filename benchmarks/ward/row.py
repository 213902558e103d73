"""What a row of the table is."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from peerward.core.settings import Tree

GRAPHS = Path(__file__).parent / "graphs"


@dataclass(frozen=True)
class SiteOptimizer:
    """`name` is a class of `torch.optim`."""

    name: str
    lr: float


@dataclass(frozen=True, eq=False)
class Row:
    """`settings(data folder, seed)` gives an experiment without its defence.

    A row with `optimizers` runs as scripts that call `peerward.join`, one process for each.
    """

    name: str
    group: str
    settings: Callable[[Path, int], Tree]
    closing_rounds: int = 0
    has_pooled_reference: bool = False
    optimizers: tuple[SiteOptimizer, ...] = ()

    @property
    def is_attacked(self) -> bool:
        return self.name.endswith("/attacked")


def name_of(function: Callable[..., object]) -> str:
    """The function as settings name it."""
    return f"{function.__module__}:{function.__name__}"
