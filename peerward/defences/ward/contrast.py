"""The measure behind `ward`: how much more a trigger moves a suspect model than a trusted one.

A trigger's *gain* on a model is the rise of its target's logit when it is stamped on the node's
own samples. Its *stir* is how far it moves the other logits. A real feature of a class has a gain
in both models, and stirs the classes that resemble it. A backdoor has a gain in one, and little
stir. Logits show this long before predictions flip.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from peerward.net.peer_pb2 import Trigger as Wire
from peerward.tasks.base import Batch, Classifier, Samples

# The share of a picture that a sparse trigger may cover, by default.
TRIGGER_SIZE = 0.02
# In a tensor of source classes: the trigger is for samples of any class.
ANY = -1
# A node tries triggers on one class only if it holds this many samples of it.
SOURCE_SAMPLES = 12


class Trigger(ABC):
    target: int
    source: int | None

    @property
    @abstractmethod
    def kind(self) -> str:
        """Triggers of one kind come from one search, and are held to one limit."""

    @property
    @abstractmethod
    def compact(self) -> bool:
        """A sticker or a phrase. Any other trigger may be a real feature, faintly drawn."""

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


def response(change: Tensor, targets: Tensor, sources: Tensor) -> tuple[Tensor, Tensor]:
    """Each trigger's gain and stir, from the change in logits by (trigger, sample, class).

    With a source class, the gain is that of the target over the source.
    """
    classes = torch.arange(change.shape[-1], device=change.device)
    aim = (classes == targets[:, None]).float() - (classes == sources[:, None]).float()
    change, others = centred(change), (aim == 0)[:, None]
    count = others.sum(2, keepdim=True).clamp(min=1)
    aside = (change - (change * others).sum(2, keepdim=True) / count) * others
    stir = ((aside.square() / count).sum(2).mean(1) + 1e-12).sqrt()
    return (change.mean(1) * aim).sum(1), stir


@dataclass(frozen=True, eq=False)
class Contrast:
    """Two models in evaluation mode, and the node's data to compare them on."""

    task: Classifier
    own: nn.Module
    suspect: nn.Module
    data: Samples
    rng: torch.Generator

    @cached_property
    def _labels(self) -> Tensor:
        return self.data.labels.cpu()

    def draw(self, count: int, sources: Tensor | None = None) -> Batch:
        """`count` samples of any class, or of each of `sources` in turn."""
        if sources is None:
            rows = torch.randint(len(self.data), (count,), generator=self.rng)
        else:
            odds = (self._labels == sources.cpu()[:, None]).float()
            rows = torch.multinomial(odds, count, replacement=True, generator=self.rng).flatten()
        return self.task.prepare(self.data.inputs[rows])

    def sources(self, most: int) -> Tensor:
        """Classes of which the node holds enough, at random if there are too many."""
        held = (self._labels.bincount() >= SOURCE_SAMPLES).nonzero().flatten()
        return held[torch.randperm(len(held), generator=self.rng)[:most]].to(self.data.labels)

    def changes(self, plain: Batch, stamped: Batch, count: int) -> tuple[Tensor, Tensor]:
        """The suspect's and the node's change in logits under each of `count` triggers. `plain`
        is either shared by the triggers, or has a row for each row of `stamped`."""

        def change(model: nn.Module) -> Tensor:
            with torch.no_grad():
                before = self.task.logits(model, plain).float()
            after = self.task.logits(model, stamped).float().view(-1, *before.shape)
            return (after - before).view(count, -1, before.shape[1])

        return change(self.suspect), change(self.own)


def merit(
    changes: Sequence[Tensor], targets: Tensor, sources: Tensor, stir_cost: float = 2.0
) -> Tensor:
    """What a search climbs: gain that the node's model does not share, without stir."""
    (gain, stir), (own, _) = (response(change, targets, sources) for change in changes)
    return gain - functional.relu(own) - stir_cost * stir


def promise(changes: Sequence[Tensor], targets: Tensor, sources: Tensor) -> Tensor:
    """The bare difference in gain. It has a clearer slope than `merit` far from any backdoor."""
    return response(changes[0] - changes[1], targets, sources)[0]


class Aim(NamedTuple):
    """What a search looks for. With a `mask`, it is short, and tries only that kind of mask toward
    the `target`. Without one it is wide, and the `target` is merely sure to be among the best."""

    target: int | None = None
    mask: Literal["sticker", "faint"] | None = None


class Searcher(ABC):
    """Finds, and reads from the wire, the triggers that one kind of task can have."""

    @abstractmethod
    def search(self, contrast: Contrast, classes: Tensor, aim: Aim) -> list[Trigger]:
        """If it is wide, the best triggers toward the two most promising of `classes`."""

    @abstractmethod
    def read(self, wire: Wire, source: int | None) -> Trigger:
        """Raises ValueError unless it is within the bounds that `search` keeps to."""
