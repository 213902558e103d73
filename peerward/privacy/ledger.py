"""The steps that a node has trained, and the privacy that they have cost.

The ledger is a file apart from the checkpoint. A resumed node trains a round again, but a neighbour
may have seen the first try, so both count.
"""

import os
import warnings
from functools import lru_cache

import numpy as np
from pydantic import BaseModel, Field, ValidationError

from peerward.core.errors import InputError
from peerward.core.events import PrivacySpent, Warned
from peerward.core.files import write_json
from peerward.privacy.options import PrivacyOptions
from peerward.runs.store import Store, disk_error
from peerward.runs.stored import CHECKPOINT, FORMAT, read_json

LEDGER = "privacy.json"


class _Entry(BaseModel):
    noise: float = Field(gt=0)
    rate: float = Field(gt=0, le=1)
    steps: int = Field(ge=0)


class Ledger:
    """Call `plan` before the rest. `noise` is in units of the clipping norm."""

    def __init__(self, options: PrivacyOptions, store: Store) -> None:
        self._options, self._store, self._path = options, store, store.folder / LEDGER
        self._entries: list[_Entry] = []
        self._has_warned = False
        if self._path.exists():
            try:
                self._entries = [_Entry(**entry) for entry in read_json(self._path)["entries"]]
            except (ValidationError, KeyError, TypeError):
                raise InputError(f"The ledger {self._path} is damaged. Restore it.") from None
        elif any(store.folder.glob(CHECKPOINT.replace(".", "*"))):
            raise InputError(
                f"{store.folder} holds a checkpoint and no {LEDGER}, so what it has spent is not "
                "known. Restore that file, or start in a new folder."
            )
        self.save()

    def plan(self, rate: float, steps: int) -> None:
        """Picks the noise at which `steps` steps, each on a share `rate` of the rows, spend the
        budget. A resumed node keeps its noise, so it does not buy more steps with worse ones."""
        if not self._entries or self._entries[-1].rate != rate:
            noise = _noise_for(self._options.epsilon, self._options.delta, rate, steps)
            self._entries.append(_Entry(noise=noise, rate=rate, steps=0))
        self.noise = self._entries[-1].noise

    def can_afford(self, steps: int) -> bool:
        if self.epsilon(steps) <= self._options.epsilon:
            return True
        if not self._has_warned:
            self._has_warned = True
            text = (
                f"has stopped training at epsilon {self.epsilon():.3g}, as more would pass its "
                f"budget of {self._options.epsilon:g}. It still mixes"
            )
            self._store.note(Warned(text))
        return False

    def count(self, steps: int) -> None:
        self._entries[-1].steps += steps

    def epsilon(self, more_steps: int = 0) -> float:
        history = [(entry.noise, entry.rate, entry.steps) for entry in self._entries]
        if more_steps:
            history.append((*history[-1][:2], more_steps))
        return _epsilon(history, self._options.delta)

    def save(self) -> None:
        """This must come before a state that holds the counted steps leaves the node."""
        entries = [entry.model_dump() for entry in self._entries]
        spent = {"epsilon": self.epsilon(), "delta": self._options.delta}
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            write_json(self._path, {"format": FORMAT, **spent, "entries": entries})
            # The new name must be on the disk too, or a power cut could bring the old file back.
            handle = os.open(self._path.parent, os.O_RDONLY)
            os.fsync(handle)
            os.close(handle)
        except OSError as error:
            raise disk_error(self._path.parent, error) from None
        self._store.note(PrivacySpent(spent["epsilon"], spent["delta"]))


def _epsilon(history: list[tuple[float, float, int]], delta: float) -> float:
    """By Rényi accounting, which stays valid when a run stops at a point that was not planned."""
    if not any(steps for _, _, steps in history):
        return 0.0
    from opacus.accountants import RDPAccountant
    from opacus.accountants.analysis.rdp import get_privacy_spent

    total = sum(steps * _cost_of_a_step(noise, rate) for noise, rate, steps in history if steps)
    with warnings.catch_warnings(action="ignore"):  # Opacus warns where a bound could be tighter.
        return float(
            get_privacy_spent(orders=RDPAccountant.DEFAULT_ALPHAS, rdp=total, delta=delta)[0]
        )


@lru_cache
def _cost_of_a_step(noise: float, rate: float) -> np.ndarray:
    """Its Rényi divergence at each order, which takes longer to work out than many a step."""
    from opacus.accountants import RDPAccountant
    from opacus.accountants.analysis.rdp import compute_rdp

    return compute_rdp(q=rate, noise_multiplier=noise, steps=1, orders=RDPAccountant.DEFAULT_ALPHAS)


@lru_cache
def _noise_for(epsilon: float, delta: float, rate: float, steps: int) -> float:
    from opacus.accountants.utils import get_noise_multiplier

    try:
        with warnings.catch_warnings(action="ignore"):
            return get_noise_multiplier(
                target_epsilon=epsilon,
                target_delta=delta,
                sample_rate=rate,
                steps=steps,
                accountant="rdp",
                epsilon_tolerance=epsilon / 1000,
            )
    except ValueError:
        raise InputError(f"No noise reaches privacy.epsilon {epsilon:g}. Raise it.") from None
