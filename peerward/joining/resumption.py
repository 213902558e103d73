"""How a script differs from the one that wrote the checkpoint from which it goes on."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from peerward.core.errors import InputError, brief, listed
from peerward.joining import hyperparameters


@dataclass(eq=False)
class Resumption:
    """`data` is a checksum of the audit data, if there is any, and `read_data` takes it again.
    Make it before the checkpoint is loaded into the `kept` objects."""

    kept: Collection[Any]
    meaning: Mapping[str, str]
    defence: str
    data: str | None
    read_data: Callable[[], str | None]
    # These are phrases for what the script has changed.
    changes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._settings = hyperparameters.read(self.kept)

    def state_dict(self) -> dict[str, Any]:
        facts = {"meaning": self.meaning, "defence": self.defence, "data": self.data}
        return facts | {"settings": self._settings}

    def require_same_meaning(self, saved: Mapping[str, Any], home: Path) -> None:
        for key, was in saved["meaning"].items():
            if (now := self.meaning.get(key, was)) != was:
                raise InputError(
                    f"The checkpoint in {home} is of another model: {key} was {brief(was)} and is "
                    f"now {brief(now)}. Build the model as before, or use another folder."
                )

    def compare(self, saved: Mapping[str, Any]) -> None:
        """Call it once the checkpoint is loaded. Settings that were changed then take effect."""
        self._settings, self.changes = hyperparameters.apply(
            self.kept, saved["settings"], self._settings
        )
        if saved["defence"] != self.defence:
            self.changes.append(f"the defence from {saved['defence']} to {self.defence}")
        differs = None not in (saved["data"], self.data) and saved["data"] != self.data
        # Data that is augmented by a generator of its own differs at every reading.
        if differs and self.read_data() == self.data:
            self.changes.append("its data or their batches")

    def require_same_run(self, rounds: int, home: Path) -> None:
        """For a script that trains no round. It would hold the earlier run's model as its own."""
        if self.changes:
            raise InputError(
                f"Nothing is left to train: {home} holds the model of an earlier run of {rounds} "
                f"rounds, and this script has changed {listed(self.changes)}. Set the site's 'out' "
                "to a new folder for a new run, or train more rounds to go on from that one."
            )
