"""How high a score must be to convict, measured from what searches find in clean classes."""

import statistics
from collections.abc import Mapping

from peerward.defences.ward.pool import Exhibit

_NULLS_KEPT = 12
# By kind of trigger, the least null that a limit rests on, as a few poor searches could give any.
_LEAST_NULL = {"mask": 2.2, "class mask": 3.3, "tokens": 1.5, "vector": 2.2}
# The share of a limit that holds on replay. Much of what a search finds is the noise of one state,
# and a trigger that was fitted to some other state has had no such help.
_REPLAYED = 2 / 3
# Times the least null. Or an attacker could raise it at will, with a second backdoor as a decoy.
_MOST_NULL = 1.6
_LEAST_DANGER = 0.22


class Limits:
    """A view of `nulls`, a dictionary in a rule's memory."""

    def __init__(self, nulls: dict[str, list[float]], strictness: float, classes: int) -> None:
        self._nulls, self._strictness = nulls, strictness
        # The best of few classes is less of an outlier than the best of many.
        self._few = min(1.0, 0.7 + classes / 100)

    def of(self, kind: str, fitted: bool) -> float:
        least = _LEAST_NULL[kind]
        measured = statistics.median(self._nulls.get(kind) or [0])
        floor = least * self._few if kind == "mask" else least
        null = min(max(measured, floor), _MOST_NULL * least)
        return self._strictness * null * (1 if fitted else _REPLAYED)

    def of_danger(self, fitted: bool) -> float:
        """It has no ceiling, since on skewed data honest neighbours can turn every sample."""
        # The zeros stand in for searches to come: of the first few, most may be of attackers.
        seen = self._nulls.get("danger", [])
        null = statistics.median([*seen, *[0.0] * ((_NULLS_KEPT - len(seen)) // 3)])
        return self._strictness * max(null, _LEAST_DANGER) * (2 if fitted else 1)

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
            best.append(first)
        return list(dict.fromkeys(best))

    def _note(self, name: str, values: list[float]) -> None:
        self._nulls[name] = [*self._nulls.get(name, []), *values][-_NULLS_KEPT:]
