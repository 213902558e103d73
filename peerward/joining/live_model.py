"""The model that a script trains, and all that must follow when a peer changes its weights."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from peerward.core.errors import InputError, RunError, listed
from peerward.core.state import Schema, State
from peerward.core.steps import watching_steps
from peerward.joining.gradients import Gradients
from peerward.joining.weight_copies import WeightCopies
from peerward.runs.kept import is_finite


class LiveModel:
    def __init__(self, model: nn.Module, schema: Schema, kept: Iterable[Any]) -> None:
        self.module, self._schema = model, schema
        self._layout = _layout_of(model)
        self._frozen = [name for name, p in model.named_parameters() if not p.requires_grad]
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

    def require_unchanged(self) -> None:
        """Raises if the model no longer has the tensors that it joined with."""
        before, now = self._layout, _layout_of(self.module)
        changes = [
            f"{name} was {before.get(name, 'absent')} and is now {now.get(name, 'absent')}"
            for name in before | now
            if before.get(name) != now.get(name)
        ]
        if changes:
            raise InputError(
                f"The model has changed since join: {listed(changes, 2)}. Its neighbours hold the "
                "tensors that it joined with. Make such a change before join, or after the peer "
                "has closed."
            )
        parameters = dict(self.module.named_parameters(remove_duplicate=False))
        if thawed := [name for name in self._frozen if parameters[name].requires_grad]:
            raise InputError(
                f"{listed(thawed, 3)} was frozen at join and trains now, so it would not be "
                "shared. Call join with it unfrozen, and freeze it afterwards."
            )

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


def _layout_of(model: nn.Module) -> dict[str, str]:
    return {
        name: f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)} on {tensor.device}"
        for name, tensor in model.state_dict().items()
    }
