"""The measure behind `ward`: how much more a trigger moves a suspect model than a trusted one.

A trigger's gain on a model is the rise of its target's logit, above the mean logit, when it is
stamped on the node's own samples. A real feature of the target class raises that logit in both
models, if unequally. A backdoor raises it in one. Logits show this long before predictions flip,
and on samples of any class, so a backdoor aimed at a single class shows too.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from peerward.protocol.peer_pb2 import Trigger as Wire
from peerward.tasks.base import Batch, Samples, Task

# A node that holds much of a class responds to its real features up to about this many times as
# strongly as a node that holds little of it.
NATURAL = 2.0
# The share of a picture that a sparse trigger may cover, by default.
TRIGGER_SIZE = 0.02


class Trigger(ABC):
    target: int

    @property
    def kind(self) -> str:
        """Triggers of one kind come from one search, and are held to one limit."""
        return "mask"

    @abstractmethod
    def __call__(self, batch: Batch) -> Batch: ...

    @abstractmethod
    def wire(self) -> Wire: ...

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """For the event log and the report."""


def centred(logits: Tensor) -> Tensor:
    logits = logits.float()
    return logits - logits.mean(-1, keepdim=True)


def excess(suspect_gain: Tensor, own_gain: Tensor) -> Tensor:
    """The part of the suspect's gain that the node's own does not explain."""
    return suspect_gain - NATURAL * own_gain.clamp(min=0)


@dataclass(frozen=True, eq=False)
class Contrast:
    """Two models in evaluation mode, and the node's data to compare them on."""

    task: Task
    own: nn.Module
    suspect: nn.Module
    data: Samples
    rng: torch.Generator

    def draw(self, count: int) -> Batch:
        rows = torch.randint(len(self.data), (count,), generator=self.rng)
        return self.task.prepare(self.data.inputs[rows])

    def excess(self, plain: Batch, stamped: Batch) -> Tensor:
        """For each of several triggers, and each class. `stamped` is `plain` under each in turn."""

        def gain(model: nn.Module) -> Tensor:
            with torch.no_grad():
                before = centred(self.task.logits(model, plain))
            after = centred(self.task.logits(model, stamped))
            return (after.view(-1, *before.shape) - before).mean(1)

        return excess(gain(self.suspect), gain(self.own))


class Searcher(ABC):
    """Finds, and reads from the wire, the triggers that one kind of task can have."""

    @abstractmethod
    def search(self, contrast: Contrast, classes: Tensor) -> list[Trigger]:
        """The best triggers toward the two most promising of `classes`."""

    @abstractmethod
    def read(self, wire: Wire) -> Trigger:
        """Raises ValueError unless it is within the bounds that `search` keeps to."""
