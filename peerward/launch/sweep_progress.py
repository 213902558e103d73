"""How far a sweep has come, and how long the rest may take."""

import heapq
from collections.abc import Mapping
from statistics import fmean

from peerward.lab.sweep import Cell


class SweepProgress:
    """A cell is expected to take as long as the finished ones with which it shares most labels.
    The caller gives the time, in seconds."""

    def __init__(self, due: list[Cell], finished: Mapping[Cell, float], slots: int) -> None:
        self._due, self._took, self._slots = list(due), dict(finished), slots
        self._total, self._began = len(due) + len(finished), dict[Cell, float]()

    def begin(self, cell: Cell, now: float) -> None:
        self._due.remove(cell)
        self._began[cell] = now

    def end(self, cell: Cell, now: float, has_finished: bool) -> None:
        began = self._began.pop(cell)
        if has_finished:
            self._took[cell] = now - began

    def words(self, now: float) -> str:
        left = len(self._due) + len(self._began)
        count = f"{self._total - left} of {self._total} cells"
        if not left or not self._took:
            return count
        free_at = [max(self._expected(cell) + at - now, 0) for cell, at in self._began.items()]
        free_at = sorted(free_at + [0.0] * (self._slots - len(free_at)))
        for seconds in self._all_expected():
            heapq.heapreplace(free_at, free_at[0] + seconds)
        return f"{count}, about {_duration(max(free_at))} left"

    def _all_expected(self) -> list[float]:
        """Of a large sweep, a sample of the cells stands for the rest."""
        step = 1 + len(self._due) * len(self._took) // 20_000
        return [seconds for cell in self._due[::step] for seconds in [self._expected(cell)] * step]

    def _expected(self, cell: Cell) -> float:
        shared = {other: len(cell.labels.items() & other.labels.items()) for other in self._took}
        most = max(shared.values())
        return fmean(self._took[other] for other, count in shared.items() if count == most)


def _duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
