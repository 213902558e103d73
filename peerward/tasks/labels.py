"""Labels as users write them (numbers or names, in any letter case) turned into class indices."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from peerward.core.errors import InputError, brief, listed

MAX_CLASSES = 100_000
_NUMBER = re.compile(r"\d{1,9}(\.0+)?", re.ASCII)


# Spreadsheets, R, pandas and databases write these where there is no value.
NO_VALUE = frozenset({"", "n/a", "#n/a", "na", "<na>", "n.a", "nan", "null", "?"})
_YES_AND_NO = (("yes", "no"), ("true", "false"), ("on", "off"))


def tidy(value: object, keep_case: bool = False) -> str:
    """Empty where there is no label."""
    absent = value is None or (isinstance(value, float) and not math.isfinite(value))
    return _tidy("" if absent else str(value), keep_case)


@lru_cache(maxsize=4096)
def _tidy(text: str, keep_case: bool) -> str:
    text = " ".join(unicodedata.normalize("NFKC", text).split())
    text = (text if keep_case else text.casefold()).removesuffix(".")
    return str(int(float(text))) if _NUMBER.fullmatch(text) else text


def spelt_as_in(found: Sequence[object], names: Sequence[str | int]) -> list[str | int]:
    """YAML reads yes, true and on alike, so such a class takes the spelling that the data has."""
    seen = set(map(tidy, found)) if any(isinstance(name, bool) for name in names) else set()
    yes, no = max(_YES_AND_NO, key=lambda pair: len(seen & set(pair)))
    return [(yes if name else no) if isinstance(name, bool) else name for name in names]


class Classes:
    """The classes that were set, or else those found among the training labels.

    Numbers with gaps, such as 1 to 4 or 0, 90 and 180, are names like any other. They stay the
    indices of their classes without `renumber`, and where a model that is already built has
    `outputs` for every number up to the largest. With `keep_case`, A and a are two classes.
    """

    def __init__(
        self,
        setting: int | Sequence[str | int] | None,
        found: Sequence[object],
        found_in_test: Sequence[object] = (),
        renumber: bool = True,
        outputs: int | None = None,
        keep_case: bool = False,
    ) -> None:
        key = self._key = partial(tidy, keep_case=keep_case)
        if isinstance(setting, Sequence):
            setting = spelt_as_in(found, setting)
        names: list[str] = []
        self.renumbered = False
        spellings = map(str, setting if isinstance(setting, Sequence) else found)
        written = {key(text): text.strip() for text in reversed(dict.fromkeys(spellings))}
        if setting is None:
            seen = Counter(filter(None, map(key, found)))
            numbers = {int(text): count for text, count in seen.items() if _NUMBER.fullmatch(text)}
            # Among numbers, a stray word such as N/A is a mistake to report, not another class.
            if sum(numbers.values()) <= 0.9 * seen.total():
                setting = sorted(seen)
            else:
                tested = {int(t) for t in map(key, found_in_test) if _NUMBER.fullmatch(t)}
                used = sorted({*numbers, *(n for n in tested if n <= max(numbers))})
                has_gaps, setting = 1 < len(used) <= used[-1], used[-1] + 1
                if has_gaps and outputs is not None and outputs > used[-1]:
                    setting = outputs
                elif has_gaps and renumber:
                    self.renumbered, setting = True, used
        if not isinstance(setting, int):
            names = [key(name) for name in setting]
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
        indices = [self._index.get(self._key(value), -1) for value in values]
        if -1 in indices:
            row = indices.index(-1)
            known = listed(self.names) or f"0 to {self.count - 1}"
            raise InputError(
                f"{where(row)}: unknown label {brief(values[row])}. The classes are {known}. "
                "Correct the label, or set task.classes."
            )
        return torch.tensor(indices, dtype=torch.int64)
