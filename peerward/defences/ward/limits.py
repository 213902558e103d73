"""How high a trigger's score must be to convict, from what searches find in clean classes."""

import math
import statistics
from collections.abc import Mapping

from peerward.defences.ward import calibration
from peerward.defences.ward.contrast import Aim
from peerward.defences.ward.options import USUAL_RATE, WardOptions
from peerward.defences.ward.pool import Exhibit

# What a search finds drifts as the models learn, so only the latest nulls count.
_NULLS_KEPT = 12
# By kind of trigger, the least that a null counts for, as a few poor searches could give any.
_LEAST_NULL = {"mask": 2.2, "class mask": 3.3, "tokens": 1.5, "vector": 2.2}
# Times the least null. Or an attacker could raise it at will, with a second backdoor as a decoy.
_MOST_NULL = 1.6
# The share of a limit that holds on replay. Much of what a search finds is the noise of one state,
# and a trigger that was fitted to some other state has had no such help.
_REPLAYED = 2 / 3
# A limit is for the best of many classes and masks, so a search for one faint mask has this share
# of it. A search for one sticker has all of it, since it is often aimed at a real symbol.
_ONE_FAINT_MASK = 0.45
# The usual danger counts for at least this, or a few poor searches would make any trigger alarming.
_LEAST_DANGER = 0.22


class Limits:
    """A view of `nulls`, a dictionary in a rule's memory. In each limit, `search` is the one that
    fitted the trigger to the very state that it is tried on, or None on replay."""

    def __init__(self, nulls: dict[str, list[float]], options: WardOptions, classes: int) -> None:
        self._nulls, self._options = nulls, options
        # The best of few classes is less of an outlier than the best of many.
        self._few = min(1.0, 0.7 + classes / 100)
        # Nulls that all agree have this noise, which puts the usual limit at `strictness`.
        unit = calibration.limit([0.0] * _NULLS_KEPT, USUAL_RATE, noise=1.0)
        self._noise = math.log(options.strictness) / unit
        self._by_kind = {kind: self._calibrated(kind) for kind in _LEAST_NULL}

    def of(self, kind: str, search: Aim | None) -> float:
        if search is None:
            return self._by_kind[kind] * _REPLAYED
        return self._by_kind[kind] * (_ONE_FAINT_MASK if search.mask == "faint" else 1)

    def _calibrated(self, kind: str) -> float:
        """Scores are ratios, so it is their logarithms that are calibrated."""
        least = _LEAST_NULL[kind]
        floor = least * self._few if kind == "mask" else least
        seen = [min(max(null, floor), _MOST_NULL * least) for null in self._nulls.get(kind) or [0]]
        # The median stands in for searches to come.
        nulls = seen + [statistics.median(seen)] * (_NULLS_KEPT - len(seen))
        rate = self._options.false_positive_rate
        return math.exp(calibration.limit([*map(math.log, nulls)], rate, self._noise))

    def of_danger(self, search: Aim | None) -> float:
        """It has no ceiling, since on skewed data honest neighbours can turn every sample."""
        # The zeros stand in for searches to come: of the first few, most may be of attackers.
        seen = self._nulls.get("danger", [])
        null = statistics.median([*seen, *[0.0] * ((_NULLS_KEPT - len(seen)) // 3)])
        return self._options.margin * max(null, _LEAST_DANGER) * (1 if search is None else 2)

    def calibrate(
        self, scores: Mapping[Exhibit, float], dangers: Mapping[Exhibit, float]
    ) -> list[Exhibit]:
        """Returns a search's best of each kind, and its most dangerous."""
        best = [max(dangers, key=dangers.__getitem__)]
        self._note("danger", [dangers[best[0]]])
        for kind in sorted({exhibit.trigger.kind for exhibit in scores}):
            alike = (exhibit for exhibit in scores if exhibit.trigger.kind == kind)
            first, *rest = sorted(alike, key=lambda exhibit: -scores[exhibit])
            # The runner-up class shows what a search finds where there is no backdoor.
            self._note(
                kind, [scores[e] for e in rest if e.trigger.target != first.trigger.target][:1]
            )
            self._by_kind[kind] = self._calibrated(kind)
            best.append(first)
        return list(dict.fromkeys(best))

    def _note(self, name: str, values: list[float]) -> None:
        self._nulls[name] = [*self._nulls.get(name, []), *values][-_NULLS_KEPT:]
