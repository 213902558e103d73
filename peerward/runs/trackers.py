"""Passes scores and verdicts on to TensorBoard, MLflow or W&B."""

from collections.abc import Callable, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from peerward.core import events
from peerward.core.errors import InputError
from peerward.core.verdict import Verdict


def verdict_figures(verdicts: Mapping[int, Verdict], names: Mapping[int, str]) -> dict[str, float]:
    """Under keys such as `peerward/north/refused`. MLflow takes few other signs in a key."""
    figures = {}
    for node, verdict in verdicts.items():
        values = {"refused": verdict.refused, "weight": verdict.weight, **verdict.scores}
        for key, value in values.items():
            if value is not None:
                figures[tracker_key(names.get(node, f"node {node}"), key)] = float(value)
    return figures


def tracker_key(*parts: str) -> str:
    plain = ("".join(c if c.isalnum() else "_" for c in part) for part in parts)
    return "/".join(["peerward", *plain])


def require_installed(kinds: Sequence[str]) -> None:
    if missing := [kind for kind in kinds if not find_spec(kind)]:
        raise InputError(f"'trackers' needs a library: pip install {' '.join(missing)}")


class Trackers:
    """TensorBoard's files go in `home`. MLflow and W&B take their settings from the environment."""

    def __init__(
        self, kinds: Sequence[str], home: Path, names: Callable[[], Mapping[int, str]]
    ) -> None:
        self._names = names
        self._trackers: list[Any] = []
        require_installed(kinds)
        if kinds:
            from accelerate import PartialState
            from accelerate.tracking import LOGGER_TYPE_TO_CLASS

            PartialState()
            for kind in kinds:
                place = {"logging_dir": home} if kind == "tensorboard" else {}
                tracker = LOGGER_TYPE_TO_CLASS[kind]("peerward", **place)
                # Before accelerate 1.8, making a tracker also started it.
                getattr(tracker, "start", bool)()
                self._trackers.append(tracker)

    def take(self, event: events.Event) -> None:
        figures: Mapping[str, float | None] = {}
        if self._trackers and isinstance(event, events.Scored):
            scores = {"accuracy": event.accuracy, **event.metrics}
            figures = {tracker_key(name): value for name, value in scores.items()}
        elif self._trackers and isinstance(event, events.RoundDone):
            figures = verdict_figures(event.neighbours, self._names())
        if known := {key: value for key, value in figures.items() if value is not None}:
            for tracker in self._trackers:
                tracker.log(known, step=event.round)

    def close(self) -> None:
        trackers, self._trackers = self._trackers, []
        for tracker in trackers:
            tracker.finish()
