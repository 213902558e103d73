"""The model that a script trains, and all that must follow when a peer changes its weights."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from peerward.core.errors import RunError
from peerward.core.state import Schema, State
from peerward.core.steps import watching_steps
from peerward.joining.gradients import Gradients
from peerward.joining.layout import Layout
from peerward.joining.weight_copies import WeightCopies
from peerward.runs.kept import is_finite


class LiveModel:
    def __init__(self, model: nn.Module, schema: Schema, kept: Iterable[Any]) -> None:
        self.module, self._schema = model, schema
        self.layout = Layout(model)
        self._copies = WeightCopies(model, kept)
        self.gradients = Gradients(model)
        self._spoilt: WeakSet[Any] = WeakSet()
        self._is_auditing = False

    @contextmanager
    def watch_optimisers(self) -> Iterator[None]:
        """Notices the optimisers that the script does not keep, and the gradients that they use."""

        def before_step(optimiser: Any) -> None:
            if optimiser in self._spoilt and not is_finite(optimiser.state_dict()):
                raise RunError(
                    f"{type(optimiser).__name__} holds NaN from a round that was undone, and would "
                    "spoil every later one. Finished rounds are safe. List it in keep=, so that it "
                    "goes back with the model."
                )
            self._spoilt.discard(optimiser)
            if not self._is_auditing:
                self._copies.notice(optimiser)

        with watching_steps(before_step), watching_steps(self.gradients.note_step, after=True):
            yield

    @contextmanager
    def auditing(self) -> Iterator[None]:
        """A defence's own optimisers train copies, and are none of the script's."""
        self._is_auditing = True
        try:
            yield
        finally:
            self._is_auditing = False

    @torch.no_grad()
    def move_to(self, state: State) -> None:
        """Loads a mixed state, and moves the optimisers' copies of the weights as far."""
        masters = self._copies.masters()
        pairs = [*masters, *self._copies.in_states()]
        tensors = self.module.state_dict(keep_vars=True) if pairs else {}
        entries = {id(tensors[e.name]): e for e in self._schema.floats if pairs}
        for parameter, copy in pairs:
            if entry := entries.get(id(parameter)):
                new = state.vector[entry.span].view(entry.shape).to(parameter)
                copy += new.to(copy) - parameter.to(copy)
        self._load(state)
        _align(masters)

    @torch.no_grad()
    def reset_to(self, state: State) -> None:
        """Loads the state of a finished round, and puts it in the master weights too."""
        masters = self._copies.masters()
        self._load(state)
        _align(masters)

    def undo_training(self, state: State) -> None:
        self.reset_to(state)
        self._spoilt = WeakSet(self._copies.optimisers)

    def _load(self, state: State) -> None:
        self._schema.load(self.module, state.vector, state.extras)
        torch.clear_autocast_cache()


def _align(masters: Iterable[tuple[Tensor, Tensor]]) -> None:
    """A master's value stays wherever it rounds to its parameter's."""
    for parameter, master in masters:
        master.copy_(master.where(master.to(parameter) == parameter, parameter.to(master)))
