"""Brings a Lightning `Trainer` to the batch after which its peer's last round ran.

A round comes before that batch's validation, checkpoints and early stopping. A resumed Trainer
takes one batch, which is then undone, and gets the counters that it had at the round. All that
followed the round then follows again, as it did in the unbroken run.
"""

from copy import deepcopy
from typing import Any


class TrainerPlace:
    """The Trainer's counters and its callbacks' states, as they were at the last round."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._noted: dict[str, Any] = {}
        self._has_noted = False

    @property
    def step(self) -> int | None:
        """That of the last round, if there has been one."""
        return self._noted.get("step")

    def _parts(self) -> dict[str, Any]:
        fit, epoch = self._trainer.fit_loop, self._trainer.fit_loop.epoch_loop
        counters = {
            "epochs": fit.epoch_progress,
            "batches": epoch.batch_progress,
            "schedulers": epoch.scheduler_progress,
            "steps": epoch.automatic_optimization.optim_progress,
            "manual steps": epoch.manual_optimization.optim_step_progress,
            "validation batches": epoch.val_loop.batch_progress,
        }
        return counters | {each.state_key: each for each in self._trainer.callbacks}

    def note(self) -> None:
        """Call it just before a round."""
        states = {name: part.state_dict() for name, part in self._parts().items()}
        self._noted = {
            "step": self._trainer.global_step,
            "logged step": self._trainer.fit_loop.epoch_loop._batches_that_stepped,
            "parts": deepcopy({name: state for name, state in states.items() if state}),
        }
        self._has_noted = True

    def go_there(self) -> None:
        self._trainer.fit_loop.epoch_loop._batches_that_stepped = self._noted["logged step"]
        for name, part in self._parts().items():
            if name in self._noted["parts"]:
                part.load_state_dict(deepcopy(self._noted["parts"][name]))

    def state_dict(self) -> dict[str, Any]:
        return self._noted

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A round that ends in NaN is undone, but its batches still count."""
        if not self._has_noted:
            self._noted = state
