"""The copies of a model's weights that some optimisers hold, and write back at their next step.

Master weights are exact copies, which an optimiser steps in place of the parameters. Lookahead's
slow weights and a schedule-free optimiser's second sequence are near copies in its state. Unless
both kinds move with the model, that step undoes a sync.
"""

import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from peerward.core.attributes import is_dtensor, optimisers_in, parameters_of
from peerward.tasks.batches import tensors_of

# A slot of an optimiser's state is a copy if it is within this share of the weights' length of
# them. Moments and other statistics of the gradient bear no likeness to the weights.
_NEAR = 0.5


class _Master(NamedTuple):
    """A parameter's copy, which lies in `tensor` from the element `start` on."""

    parameter: Tensor
    tensor: Tensor
    start: int

    @property
    def values(self) -> Tensor:
        if self.tensor.shape == self.parameter.shape:
            return self.tensor.detach()
        part = self.tensor.detach().view(-1)[self.start : self.start + self.parameter.numel()]
        return part.view(self.parameter.shape)

    @property
    def is_in_step(self) -> bool:
        """Whether the parameter is still a rounding of it."""
        parameter, rounding = self.parameter.detach(), torch.finfo(self.parameter.dtype).eps
        return torch.allclose(self.values.to(parameter), parameter, rounding, equal_nan=True)


class WeightCopies:
    """Make it before a checkpoint is loaded, while the `kept` objects still agree with the
    model."""

    def __init__(self, model: nn.Module, kept: Iterable[Any]) -> None:
        self._model = model
        self._masters: WeakKeyDictionary[Any, list[_Master]] = WeakKeyDictionary()
        # Another thread's optimiser may step at any time.
        self._lock = threading.Lock()
        self._slots: set[str] = set()
        self._others: list[_Master] = []
        for item in kept:
            optimisers = optimisers_in(item)
            for optimiser in optimisers:
                self.notice(optimiser)
            if hasattr(item, "step") and not optimisers:
                for value in getattr(item, "__dict__", {}).values():
                    tensors = list(tensors_of(value).values())
                    if any(tensor.any() for tensor in tensors):
                        self._others += self._matched(tensors)

    @property
    def optimisers(self) -> list[Any]:
        """Those that are kept or have stepped, and train this model."""
        own = set(map(id, self._model.parameters()))
        return [
            optimiser
            for optimiser, masters in self._noticed().items()
            if masters or not own.isdisjoint(map(id, parameters_of(optimiser)))
        ]

    def notice(self, optimiser: Any) -> None:
        if optimiser not in self._masters:
            masters = self._matched(parameters_of(optimiser))
            with self._lock:
                self._masters[optimiser] = masters

    def _noticed(self) -> dict[Any, list[_Master]]:
        with self._lock:
            return dict(self._masters)

    @torch.no_grad()
    def _matched(self, tensors: Sequence[Tensor]) -> list[_Master]:
        """Each tensor that is no parameter may hold the values of one, or of several end to end."""
        own, found = set(map(id, self._model.parameters())), []
        left = [p for p in self._model.parameters() if p.requires_grad and p.numel()]
        for tensor in (each for each in tensors if id(each) not in own and not is_dtensor(each)):
            start = 0
            while (at := next(_places_in(left, tensor, start), None)) is not None:
                found.append(_Master(left.pop(at), tensor, start))
                start += found[-1].parameter.numel()
        return found

    def masters(self) -> list[tuple[Tensor, Tensor]]:
        """Each parameter with its master. A tensor that only began as its copy belongs to another
        model. That shows in an optimiser that steps the parameter itself, or once the two
        differ."""
        stepped = {id(p) for optimiser in self._noticed() for p in parameters_of(optimiser)}
        found = [*self._others, *(each for some in self._noticed().values() for each in some)]
        unique = {id(m.parameter): m for m in found if id(m.parameter) not in stepped}
        return [
            (master.parameter, master.values) for master in unique.values() if master.is_in_step
        ]

    @torch.no_grad()
    def in_states(self) -> list[tuple[Tensor, Tensor]]:
        """Each parameter with each of its near copies."""
        own, slots = set(map(id, self._model.parameters())), defaultdict[str, Any](dict)
        for optimiser in self._noticed():
            for parameter, state in optimiser.state.items():
                for key, value in state.items() if id(parameter) in own else ():
                    is_dense = isinstance(value, Tensor) and value.layout == torch.strided
                    if is_dense and value.shape == parameter.shape and value.is_floating_point():
                        slots[key][id(value)] = parameter, value
        # A copy of the first weights is near only at first, so a slot that was near stays a copy.
        self._slots |= {key for key, pairs in slots.items() if _are_near(list(pairs.values()))}
        return [pair for key in self._slots for pair in slots[key].values()]


def _places_in(parameters: Sequence[Tensor], tensor: Tensor, start: int) -> Iterator[int]:
    """The indices of the parameters whose values the tensor holds from `start` on."""
    for at, parameter in enumerate(parameters):
        fits = tensor.ndim == 1 and start + parameter.numel() <= len(tensor)
        fits |= not start and tensor.shape == parameter.shape
        if fits and torch.equal(_Master(parameter, tensor, start).values.to(parameter), parameter):
            yield at


def _are_near(pairs: Sequence[tuple[Tensor, Tensor]]) -> bool:
    gap = sum(float(torch.dist(weight, copy.to(weight))) ** 2 for weight, copy in pairs)
    return gap < _NEAR**2 * sum(float(weight.norm()) ** 2 for weight, _ in pairs)
