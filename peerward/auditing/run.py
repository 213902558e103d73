"""`audit`, which `ward`, a newcomer and `peerward audit` all call."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from peerward.auditing.comparison import Comparison
from peerward.auditing.detector import MOST_SCORE, Detector, Score


@dataclass(frozen=True)
class Report:
    """One suspect's scores, under the names of the detectors that tested it."""

    scores: Mapping[str, Score]

    @property
    def highest(self) -> Score:
        return max(self.scores.values(), key=lambda score: score.value, default=Score(0.0))

    @property
    def overall(self) -> float:
        """The highest score. Two built-in detectors that both fall short of a finding add up as
        independent errors do. A user's test is calibrated alone, so it is not added."""
        built_in = sorted(score.value for name, score in self.scores.items() if ":" not in name)
        return max(self.highest.value, math.hypot(*(min(value, 1) for value in built_in[-2:])))

    @property
    def finding(self) -> str:
        """The reason of the first detector that has a finding. It is empty if there is none."""
        reasons = (score.reason for score in self.scores.values() if score.value > 1)
        together = f"two detectors agree: {self.highest.reason}" if self.overall > 1 else ""
        return next(reasons, together)

    @property
    def values(self) -> dict[str, float]:
        return {name: score.value for name, score in self.scores.items()}

    def without(self, *names: str) -> "Report":
        return Report({name: score for name, score in self.scores.items() if name not in names})


def audit(comparison: Comparison, detectors: Sequence[Detector]) -> dict[int, Report]:
    """Runs the detectors that apply, and returns a report for each suspect."""
    scores: dict[int, dict[str, Score]] = {key: {} for key in comparison.suspects}
    for detector in detectors:
        if scores and not detector.why_not(comparison):
            for key, score in detector.score(comparison).items():
                scores[key][detector.name] = replace(score, value=_bounded(score.value))
                if scores[key][detector.name].value > 1:
                    comparison.distrusted.add(key)
    return {key: Report(found) for key, found in scores.items()}


def _bounded(value: float) -> float:
    """NaN counts as the highest score, or a suspect could pass by overflowing."""
    return MOST_SCORE if math.isnan(value) else min(max(value, 0.0), MOST_SCORE)
