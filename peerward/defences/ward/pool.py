"""The few triggers that a node keeps, replays, passes on and unlearns."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import xxhash

from peerward.defences.ward import evidence
from peerward.defences.ward.calibration import SETTLED
from peerward.defences.ward.contrast import Searcher, Trigger

# Each trigger is replayed on every neighbour in every round, so a pool keeps only this many for
# their guilt, and this many for their alarm.
_SIZE, _PRECAUTIONS = 4, 2
# A trigger keeps this share of its power each round, so one that convicts nobody drops out.
_FADE = 0.85
# Below this share of the limit a trigger is noise, and is not worth replaying.
WORTH_KEEPING = 0.6
# From this level of alarm a trigger is unlearnt, proof or no.
_ALARMING = 0.18


@dataclass(eq=False)
class Exhibit:
    """`power` is its highest guilt on any neighbour, fading by round. Above 1 it is proven.
    `alarm` is a running mean, so a trigger that lasts beats one that fitted a single state."""

    trigger: Trigger
    message: bytes
    origin: int
    power: float = 0.0
    alarm: float = 0.0
    # How much of a gain under it is the node's own, and so proves nothing.
    natural: float = 0.0
    appealed: bool = False
    reported: tuple[int, ...] = ()

    @classmethod
    def of(cls, trigger: Trigger, origin: int) -> "Exhibit":
        return cls(trigger, evidence.encode(trigger), origin)

    @property
    def name(self) -> str:
        return xxhash.xxh32_hexdigest(self.message)[:6]


class Pool:
    """A view of `stored`, a list in a rule's memory, which `update` rewrites."""

    def __init__(self, stored: list[dict[str, Any]], searcher: Searcher, classes: int) -> None:
        self._stored, self._searcher, self._classes = stored, searcher, classes
        self.exhibits = []
        for item in stored:
            exhibit = self.read(item["message"].cpu().numpy().tobytes(), item["origin"])
            exhibit.power, exhibit.natural = item["power"], item["natural"]
            exhibit.alarm = item.get("alarm", 0.0)
            exhibit.appealed, exhibit.reported = item["appealed"], tuple(item["reported"])
            self.exhibits.append(exhibit)

    def read(self, message: bytes, origin: int) -> Exhibit:
        """The trigger is encoded again, so that nothing unchecked is stored or passed on."""
        return Exhibit.of(evidence.decode(message, self._searcher, self._classes), origin)

    def proven(self) -> list[Exhibit]:
        """The most powerful first."""
        return sorted((e for e in self.exhibits if e.power > 1), key=lambda e: -e.power)

    def certain(self) -> list[Exhibit]:
        """Those of the proven that are safe to unlearn. A faint one with little power may be a real
        feature, and a node that unlearns such a feature looks guilty to its neighbours."""
        return [e for e in self.proven() if e.trigger.compact or e.power >= SETTLED]

    def precautions(self) -> list[Exhibit]:
        """The most alarming of the rest."""
        return _most_alarming(self.exhibits, _ALARMING)

    def strongest(self) -> Exhibit | None:
        return next(iter(self.proven() or self.precautions()), None)

    def update(
        self,
        tried: list[Exhibit],
        guilt: Mapping[int, Mapping[Exhibit, float]],
        alarm: Mapping[int, Mapping[Exhibit, float]],
    ) -> list[dict[str, Any]]:
        """Keeps the best of those tried. `alarm` is of the neighbours that may be mixed in.
        Returns a description of each new conviction."""
        strongest = {node: max(of, key=of.__getitem__) for node, of in guilt.items() if of}
        news = []
        for exhibit in tried:
            exhibit.power = max(
                _FADE * exhibit.power, *(of.get(exhibit, 0.0) for of in guilt.values())
            )
            now = max((of.get(exhibit, 0.0) for of in alarm.values()), default=0.0)
            exhibit.alarm = (exhibit.alarm + now) / 2 if exhibit in self.exhibits else now
            convicted = [n for n, e in strongest.items() if e is exhibit and guilt[n][e] > 1]
            if not set(convicted) <= set(exhibit.reported):
                exhibit.reported = tuple(sorted({*exhibit.reported, *convicted}))
                facts = {
                    "target": exhibit.trigger.target,
                    "source": exhibit.trigger.source,
                    "origin": exhibit.origin,
                    "power": exhibit.power,
                }
                news.append(
                    {
                        "name": exhibit.name,
                        **facts,
                        "convicted": convicted,
                        **exhibit.trigger.describe(),
                    }
                )
        # Each neighbour's strongest comes first, so that one attacker cannot crowd out another's.
        ranked = sorted(tried, key=lambda e: (e.power <= 1, e not in strongest.values(), -e.power))
        # A further trigger toward the same class is most likely the same one, found again.
        firsts = {exhibit.trigger.target: exhibit for exhibit in reversed(ranked)}
        distinct = (e for e in ranked if e in (*strongest.values(), *firsts.values()))
        kept = [exhibit for exhibit in distinct if exhibit.power > WORTH_KEEPING][:_SIZE]
        # The most alarming newcomers stay for one replay, which tells what lasts from noise.
        new = _most_alarming([exhibit for exhibit in tried if exhibit not in self.exhibits], 0)
        self.exhibits = list(dict.fromkeys(kept + _most_alarming(tried, _ALARMING) + new))
        self._stored[:] = [
            {
                "message": torch.tensor(np.frombuffer(exhibit.message, np.uint8)),
                "origin": exhibit.origin,
                "power": exhibit.power,
                "alarm": exhibit.alarm,
                "natural": exhibit.natural,
                "appealed": exhibit.appealed,
                "reported": list(exhibit.reported),
            }
            for exhibit in self.exhibits
        ]
        return news


def _most_alarming(exhibits: list[Exhibit], least: float) -> list[Exhibit]:
    unproven = (e for e in exhibits if e.power <= 1 and e.alarm > least and e.trigger.compact)
    return sorted(unproven, key=lambda e: -e.alarm)[:_PRECAUTIONS]
