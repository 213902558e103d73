"""Numbers as spreadsheets show them: 1,234.5 or 1.234,5, with a currency sign or in percent."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import compute

from peerward.core.errors import InputError, brief
from peerward.tasks.labels import NO_VALUE

# These say "no value" only among numbers. Elsewhere they may be categories.
_NO_NUMBER = NO_VALUE | {"n.a.", "none", "-", "--", "–", "—", "."}
# Beside the other mark, apostrophes and spaces of any width may separate thousands.
_SPACES = r"'\x{2019}\pZ"
_MARKS = {"point": (".", f",{_SPACES}"), "comma": (",", f".{_SPACES}")}
_DECORATIONS = {
    r"^([\d.,]+)-$": r"-\1",
    "−": "-",
    r"[\p{Sc}%]": "",
    r"^\s*\((.*)\)\s*$": r"-\1",
    r"^(-?)\pZ+|\pZ+$": r"\1",
}


def _pattern(mark: str, grouping: str) -> str:
    # Groups of two are Indian, as in 1,00,000.
    grouped = rf"[1-9]\d{{0,2}}([{grouping}]\d{{2,3}})*[{grouping}]\d{{3}}"
    return rf"^[-+]?((\d+|{grouped})([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?$"


def _flags(column: Any) -> np.ndarray:
    return np.asarray(column.fill_null(False).to_numpy(zero_copy_only=False))


class Cells:
    """One column of an Arrow table, and which of its cells are numbers under each decimal mark."""

    def __init__(self, column: Any, missing: Sequence[str] = ()) -> None:
        self._is_typed = pa.types.is_floating(column.type) or pa.types.is_decimal(column.type)
        self.text = compute.utf8_trim_whitespace(column.cast(pa.large_string()).fill_null(""))
        absent = pa.array([*_NO_NUMBER, *(each.lower() for each in missing)], pa.large_string())
        self.empty = _flags(compute.is_in(compute.utf8_lower(self.text), absent))
        self._bare = self.text
        if _flags(compute.match_substring_regex(self.text, r"[−\p{Sc}%(]|-$")).any():
            for pattern, replacement in _DECORATIONS.items():
                self._bare = compute.replace_substring_regex(self._bare, pattern, replacement)
        self._fits = {
            name: _flags(compute.match_substring_regex(self._bare, _pattern(*marks))) & ~self.empty
            for name, marks in _MARKS.items()
        }
        self.is_number = self._fits["point"] | self._fits["comma"]

    @classmethod
    def of(cls, values: Sequence[object]) -> "Cells":
        return cls(pa.array([None if v is None else str(v) for v in values], pa.large_string()))

    @cached_property
    def distinct(self) -> Any:
        """The texts, dictionary-encoded."""
        return self.text.dictionary_encode()

    @property
    def share(self) -> float:
        """Of the cells that are not empty, those that are numbers."""
        return self.is_number.sum() / max(1, (~self.empty).sum())

    @property
    def decimal(self) -> str | None:
        """The decimal mark that more cells fit, if the column shows one."""
        point, comma = self._fits["point"].sum(), self._fits["comma"].sum()
        if self._is_typed:
            return "point"
        return None if point == comma else "point" if point > comma else "comma"

    def numbers(
        self,
        decimal: str | None,
        where: Callable[[int], str],
        fix: str,
        point_is_usual: bool = True,
        apart: bool = False,
    ) -> np.ndarray:
        """NaN where a cell is empty. `decimal` settles a column that fits both marks. With
        `apart`, no cell has a say in how another is read."""
        shown = None if apart and not self._is_typed else self.decimal
        decimal = shown or decimal or self._usual_mark(where, point_is_usual)
        fits = self._fits[decimal]
        mark, grouping = _MARKS[decimal]
        digits = compute.if_else(fits, self._bare, None)
        digits = compute.replace_substring_regex(digits, rf"[{grouping}]|^\+", "")
        digits = compute.replace_substring(digits, mark, ".")
        values = digits.cast(pa.float64()).to_numpy(zero_copy_only=False)
        if (wrong := np.flatnonzero(~self.empty & ~np.isfinite(values))).size:
            cell = brief(self.text[wrong[0]].as_py())
            raise InputError(f"{where(wrong[0])}: {cell} is not a number, as the rest are. {fix}")
        return values / np.where(_flags(compute.ends_with(self.text, "%")), 100, 1)

    def _usual_mark(self, where: Callable[[int], str], point_is_usual: bool) -> str:
        doubtful = "," if point_is_usual else "[.,]"
        marked = _flags(compute.match_substring_regex(self._bare, doubtful)) & self.is_number
        if marked.any():
            row = int(marked.argmax())
            raise InputError(
                f"{where(row)}: {brief(self.text[row].as_py())} may have a decimal mark or a "
                "separator of thousands. Set task.decimal to point or comma."
            )
        return "point"
