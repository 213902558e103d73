"""Labels as users write them (numbers or names, in any letter case) turned into class indices."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from peerward.core.errors import InputError, brief, listed

MAX_CLASSES = 100_000
_NUMBER = re.compile(r"\d{1,9}(\.0+)?", re.ASCII)


def tidy(value: object) -> str:
    """Empty where there is no label."""
    absent = value is None or (isinstance(value, float) and not math.isfinite(value))
    text = unicodedata.normalize("NFKC", "" if absent else str(value))
    text = " ".join(text.split()).casefold().removesuffix(".")
    return str(int(float(text))) if _NUMBER.fullmatch(text) else text


class Classes:
    """The classes that were set, or else those found among the training labels.

    Numbers with gaps, such as 1 to 4 or 0, 90 and 180, are names like any other. They stay the
    indices of their classes without `renumber`, and where a model that is already built has
    `outputs` for every number up to the largest.
    """

    def __init__(
        self,
        setting: int | Sequence[str | int] | None,
        found: Sequence[object],
        found_in_test: Sequence[object] = (),
        renumber: bool = True,
        outputs: int | None = None,
    ) -> None:
        names: list[str] = []
        self.renumbered = False
        spellings = map(str, setting if isinstance(setting, Sequence) else found)
        written = {tidy(text): text.strip() for text in reversed(dict.fromkeys(spellings))}
        if setting is None:
            seen = Counter(filter(None, map(tidy, found)))
            numbers = {int(text): count for text, count in seen.items() if _NUMBER.fullmatch(text)}
            # Among numbers, a stray word such as N/A is a mistake to report, not another class.
            if sum(numbers.values()) <= 0.9 * seen.total():
                setting = sorted(seen)
            else:
                tested = {int(t) for t in map(tidy, found_in_test) if _NUMBER.fullmatch(t)}
                used = sorted({*numbers, *(n for n in tested if n <= max(numbers))})
                has_gaps, setting = 1 < len(used) <= used[-1], used[-1] + 1
                if has_gaps and outputs is not None and outputs > used[-1]:
                    setting = outputs
                elif has_gaps and renumber:
                    self.renumbered, setting = True, used
        if not isinstance(setting, int):
            names = [tidy(name) for name in setting]
            if len(set(names)) < len(names):
                raise InputError("task.classes names a class twice.")
        self.names = tuple(names)
        self._written = [n if _NUMBER.fullmatch(n) else written.get(n, n) for n in names]
        self.count = setting if isinstance(setting, int) else len(names)
        if not 2 <= self.count <= MAX_CLASSES:
            raise InputError(
                f"The labels give {self.count:,} classes; from 2 to {MAX_CLASSES:,} are needed. "
                "Check the label column, or list the classes in task.classes."
            )
        numbered = not any(map(_NUMBER.fullmatch, names))
        self._index = {str(i): i for i in range(self.count if numbered else 0)}
        self._index |= {name: i for i, name in enumerate(names)}

    def describe(self) -> dict[str, Any]:
        """The name of each output of the model, as the user first wrote it."""
        names = self._written or [str(number) for number in range(self.count)]
        return {"classes": names, "renumbered": self.renumbered}

    def encode(self, values: Sequence[object], where: Callable[[int], str]) -> Tensor:
        indices = [self._index.get(tidy(value), -1) for value in values]
        if -1 in indices:
            row = indices.index(-1)
            known = listed(self.names) or f"0 to {self.count - 1}"
            raise InputError(
                f"{where(row)}: unknown label {brief(values[row])}. The classes are {known}. "
                "Correct the label, or set task.classes."
            )
        return torch.tensor(indices, dtype=torch.int64)
