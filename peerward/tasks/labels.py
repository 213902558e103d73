"""Labels as users write them (numbers or names, in any letter case) turned into class indices."""

import re
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from peerward.errors import InputError, brief, listed

MAX_CLASSES = 100_000
_NUMBER = re.compile(r"\d{1,9}(\.0+)?", re.ASCII)


def tidy(value: object) -> str:
    text = "" if value is None else " ".join(str(value).split()).casefold()
    return str(int(float(text))) if _NUMBER.fullmatch(text) else text


class Classes:
    """The classes that were set, or else those found among the training labels."""

    def __init__(self, setting: int | Sequence[str | int] | None, found: Sequence[object]) -> None:
        names: list[str] = []
        if setting is None:
            seen = {tidy(value) for value in found} - {""}
            if seen and all(map(_NUMBER.fullmatch, seen)):
                setting = max(map(int, seen)) + 1
            else:
                setting = sorted(seen)
        if not isinstance(setting, int):
            names = [tidy(name) for name in setting]
            if len(set(names)) < len(names):
                raise InputError("task.classes names a class twice.")
        self.names = tuple(names)
        self.count = setting if isinstance(setting, int) else len(names)
        if not 2 <= self.count <= MAX_CLASSES:
            raise InputError(
                f"The labels give {self.count:,} classes; from 2 to {MAX_CLASSES:,} are needed. "
                "Check the label column, or list the classes in task.classes."
            )
        numbered = not any(map(_NUMBER.fullmatch, names))
        self._index = {str(i): i for i in range(self.count if numbered else 0)}
        self._index |= {name: i for i, name in enumerate(names)}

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
