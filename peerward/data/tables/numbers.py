"""Numbers as spreadsheets show them: 1,234.5 or 1.234,5, with a currency sign or in percent."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import compute

from peerward.core.errors import InputError, brief, listed
from peerward.data.labels import NO_VALUE
from peerward.data.tables.table import Cells, Table, flags

# These say "no value" only among numbers. Elsewhere they may be categories.
_NO_NUMBER = NO_VALUE | {"n.a.", "none", "-", "--", "–", "—", "."}
USUAL_EMPTY = ("", "NA", "N/A", "NULL", "?")
# Beside the other mark, apostrophes and spaces of any width may separate thousands.
_SPACES = r"' \x{2019}\x{a0}\x{2000}-\x{200a}\x{202f}"
_MARKS = {"point": (".", f",{_SPACES}"), "comma": (",", f".{_SPACES}")}
_DECORATIONS = {
    r"^([\d.,]+)-$": r"-\1",
    "−": "-",
    r"[\p{Sc}%]": "",
    r"^\s*\((.*)\)\s*$": r"-\1",
    r"^(-?)\pZ+|\pZ+$": r"\1",
}


def matches(texts: Any, pattern: str) -> np.ndarray:
    return flags(compute.match_substring_regex(texts, pattern))


def _pattern(mark: str, grouping: str) -> str:
    # Groups of two are Indian, as in 1,00,000.
    grouped = rf"[1-9]\d{{0,2}}([{grouping}]\d{{2,3}})*[{grouping}]\d{{3}}"
    return rf"^[-+]?((\d+|{grouped})([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?$"


class Spellings:
    """Which of a column's different texts are numbers, and under which decimal mark."""

    def __init__(self, cells: Cells, missing: Sequence[object] = ()) -> None:
        self.texts, self.codes = cells.coded()
        self.counts = np.bincount(self.codes, minlength=len(self.texts))
        absent = pa.array([*_NO_NUMBER, *(str(each).lower() for each in missing)])
        self.is_filled = ~flags(compute.is_in(compute.utf8_lower(self.texts), absent))
        self.bare = self.texts
        if matches(self.texts, r"[−\p{Sc}%(]|-$").any():
            for pattern, replacement in _DECORATIONS.items():
                self.bare = compute.replace_substring_regex(self.bare, pattern, replacement)
        self._fits = {
            name: matches(self.bare, _pattern(*marks)) & self.is_filled
            for name, marks in _MARKS.items()
        }
        self.is_number = self._fits["point"] | self._fits["comma"]

    def share(self, chosen: np.ndarray) -> float:
        """Of the cells that are not empty, those whose text is chosen."""
        return self.counts[chosen & self.is_filled].sum() / max(
            1, self.counts[self.is_filled].sum()
        )

    @property
    def mark(self) -> str | None:
        """The decimal mark that more cells fit, if the column shows one."""
        point, comma = map(self.share, self._fits.values())
        return None if point == comma else "point" if point > comma else "comma"

    def values(self, mark: str) -> np.ndarray:
        """For each cell. It is NaN if the cell is empty, and infinite if it is no number."""
        sign, grouping = _MARKS[mark]
        digits = compute.if_else(self._fits[mark], self.bare, "inf")
        digits = compute.replace_substring_regex(digits, rf"[{grouping}]|^\+", "")
        values = compute.replace_substring(digits, sign, ".").cast(pa.float64()).to_numpy()
        values = values / np.where(flags(compute.ends_with(self.texts, "%")), 100, 1)
        return np.where(self.is_filled, values, np.nan)[self.codes]


def numbers(
    table: Table,
    cells: Cells,
    rows: np.ndarray,
    mark: str | None,
    fix: str,
    missing: Sequence[object] = (),
) -> np.ndarray:
    """For every row of the table, its value, or NaN if it is empty. It raises where one of these
    `rows` holds no number. Without a `mark`, that is a point."""
    is_text = pa.types.is_string(cells.data.type) or pa.types.is_large_string(cells.data.type)
    mark = mark if is_text else "point"
    values = _plain(cells.data, mark) if mark or table.point_is_usual else None
    if values is None:
        spellings = Spellings(cells, missing)
        if mark is None:
            _require_no_doubt(table, cells, rows, spellings)
        values = spellings.values(mark or "point")
    if codes := [float(str(each)) for each in missing if re.fullmatch(r"-?\d+\.?\d*", str(each))]:
        values = np.where(np.isin(values, codes), np.nan, values)
    if np.isinf(values).any() and (wrong := rows[np.isinf(values[rows])]).size:
        found: Counter[str] = cells.counts(wrong)
        more = f" {len(wrong):,} cells are not: {listed(map(brief, found), 8)}." * (len(wrong) > 1)
        what = f"a number with a decimal {mark}" if mark == "comma" else "a number"
        raise InputError(f"{_cell(table, cells, wrong.min())} is not {what}.{more} {fix}")
    return values


def _plain(data: Any, mark: str | None) -> np.ndarray | None:
    """The values, if every cell is empty or is a number as programs write it. This is quick."""
    if mark == "comma":
        if flags(compute.match_substring(data, ".")).any():
            return None
        data = compute.replace_substring(data, ",", ".")
    if pa.types.is_float32(data.type):
        data = data.cast(pa.string())  # This gives 0.1 for 0.1, and not 0.10000000149.
    for may_have_words in (False, True):
        with suppress(pa.ArrowException):
            if may_have_words:
                data = compute.if_else(compute.is_in(data, pa.array(USUAL_EMPTY)), None, data)
            return data.cast(pa.float64(), safe=False).to_numpy()
    return None


def _require_no_doubt(table: Table, cells: Cells, rows: np.ndarray, spellings: Spellings) -> None:
    marked = matches(spellings.bare, "," if table.point_is_usual else "[.,]") & spellings.is_number
    if (doubtful := rows[marked[spellings.codes[rows]]]).size:
        raise InputError(
            f"{_cell(table, cells, doubtful.min())} may have a decimal mark or a separator of "
            "thousands. Set task.decimal to point or comma."
        )


def _cell(table: Table, cells: Cells, at: int) -> str:
    return f"{table.where(at)}, {cells.name!r}: {brief(str(cells.data[at].as_py()).strip())}"
