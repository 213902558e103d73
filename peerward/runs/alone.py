"""The run of a site's recipe without neighbours, which shows what the study has gained it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from peerward.core.errors import InputError
from peerward.runs.record import node_folder
from peerward.study.heard_file import read_heard

# `peerward alone` sets this for a user's script, whose `join` then leaves the neighbours out.
VARIABLE = "PEERWARD_ALONE"
# These are words in the names of scores for which lower is better, and higher.
_LOWER = {"loss", "error", "rmse", "mse", "mae", "perplexity", "wer"}
_HIGHER = {"accuracy", "acc", "auc", "auroc", "f1", "r2", "dice", "iou", "precision", "recall"}


def alone_folder(out: Path) -> Path:
    return out.with_name(f"{out.name}-alone")


def scores_alone(out: Path, node: int) -> dict[str, float]:
    """Those of the site whose run folder is `out`. There are none until that run has finished."""
    try:
        heard = read_heard(node_folder(alone_folder(out.absolute()), node))
    except InputError:
        return {}
    return dict(heard.own.scores) if heard and heard.own.phase == "finished" else {}


@dataclass(frozen=True)
class Gain:
    """One score, alone and together."""

    name: str
    alone: float
    together: float

    @property
    def sign(self) -> int | None:
        """1 for a gain and -1 for a loss, or None if the name does not say which is better."""
        words = set(re.split(r"[\W_]+", self.name.lower()))
        if not words & (_LOWER | _HIGHER):
            return None
        rise = (self.together > self.alone) - (self.together < self.alone)
        return -rise if words & _LOWER else rise

    def __str__(self) -> str:
        verbs = {1: "gained", 0: "did as well as alone", -1: "did better alone", None: "differs"}
        figures = f"{self.together:.4g} together, and {self.alone:.4g} alone"
        return f"{verbs[self.sign]}: its {self.name.replace('_', ' ')} is {figures}"


def gain(alone: Mapping[str, float], together: Mapping[str, float]) -> Gain | None:
    """By the first score that both have, where a loss comes last."""
    names = sorted((name for name in together if name in alone), key=lambda name: name == "loss")
    return Gain(names[0], alone[names[0]], together[names[0]]) if names else None
