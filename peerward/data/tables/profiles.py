"""What a sample of a column's cells shows it to hold: numbers, codes, dates or texts."""

import re
from collections.abc import Sequence

import numpy as np

from peerward.data.labels import tidy
from peerward.data.tables.numbers import Spellings, matches
from peerward.data.tables.table import Cells

# Grades and ratings have no more values than this.
FEW_VALUES = 20
# Where this share of a column is numbers, or dates, the rest are taken for mistakes.
MOSTLY = 0.8
_SAMPLE = 8_000
_MONTH = r"(jan|feb|m[aä]r|apr|ma[iy]|jun|jul|aug|sep|o[ck]t|nov|de[cz])\pL{0,6}\.?"
_DAY = r"\d\d?(st|nd|rd|th|\.)?"
_DATE = "|".join(
    (
        r"(\d\d?|\d{4})[-/.年] ?\d\d?[-/.月] ?(\d\d?|(19|20)\d\d)日?([ T,].*)?",
        r"(19|20)\d\d[-/](0?[1-9]|1[0-2]|[QW]\d\d?)|(0?[1-9]|1[0-2])[-/](19|20)\d\d",
        rf"(\pL+,? )?({_DAY}[-/ ]?)?{_MONTH}[-/ ,]*({_DAY}[-/ ,]+)?\d{{2,4}}\b.*",
        r"\d\d?\.?[- ](de )?\pL{3,10}\.?[- ](de )?(19|20)\d\d",
        # These have no separators: 20230131, 31012023 or 01312023, and seconds since 1970.
        r"(19|20)\d\d(0[1-9]|1[0-2])([0-3]\d(T?\d{4,6}Z?)?)?(\.0)?",
        r"[0-3]?\d[0-3]\d(19|20)\d\d(\.0)?|1\d{9}(\d{3})?(\.\d+)?",
    )
)
_NAME_OF_A_DATE = re.compile(r"\b(dob|dt|fecha|born|\w*date|\w*datum|datetime|timestamp)\b")
# Spreadsheets count days from 1900. These are the years 2000 and 2030.
_SERIAL_DATES = 36_526, 47_484


def sample_of(rows: np.ndarray) -> np.ndarray:
    """A fixed random sample, in the order of the file."""
    if len(rows) <= _SAMPLE:
        return rows
    return rows[np.sort(np.random.default_rng(0).choice(len(rows), _SAMPLE, replace=False))]


def words_of(name: str) -> str:
    """A header in lower case, with spaces between its words."""
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))).casefold()


class Profile:
    """`values` are the sample's numbers, and are NaN where a cell has none. `keys` are equal where
    two cells are, and put numbers in order. `texts` are the different ones that are not empty."""

    def __init__(self, cells: Cells, sample: np.ndarray, missing: Sequence[object] = ()) -> None:
        self.cells, self.name = cells, cells.name
        self._spelt = spelt = Spellings(Cells(cells.name, cells.data.take(sample)), missing)
        self.texts = spelt.texts.filter(spelt.is_filled)
        self.distinct, self.filled = len(self.texts), int(spelt.counts[spelt.is_filled].sum())
        self.share = spelt.share(spelt.is_number)
        self.mark = spelt.mark if self.share >= MOSTLY else None
        values = spelt.values(spelt.mark or "point") if self.share else np.full(len(sample), np.nan)
        self.values = np.where(np.isfinite(values), values, np.nan)
        codes = np.where(spelt.is_filled[spelt.codes], spelt.codes, np.nan)
        self.keys = self.values if self.share == 1 else codes
        self.known = self.values[~np.isnan(self.values)]
        self.holds_dates = bool(self.filled) and self._are_dates()
        self.is_whole = self.share == 1 and bool((self.known % 1 == 0).all())

    @property
    def has_strays(self) -> bool:
        """Whether it is mostly numbers, and some word among them occurs only once."""
        words = self._spelt.is_filled & ~self._spelt.is_number
        return self.share >= MOSTLY and bool((self._spelt.counts[words] == 1).any())

    @property
    def is_numeric(self) -> bool:
        """A few numbers beside a word that recurs, as in 0, 1, 2 and 3+, are categories. Many
        beside a few words, such as <0.5, are numbers. Codes such as 0117 are none."""
        if self.is_whole and self._has_codes():
            return False
        numbers = int(self._spelt.is_number.sum())
        has_many = numbers > FEW_VALUES >= self.distinct - numbers
        is_mostly = self.share >= MOSTLY and self.distinct > FEW_VALUES
        return self.share == 1 or has_many or is_mostly or self.has_strays

    def _has_codes(self) -> bool:
        """An hour or an age may have a zero in front too, but not both with and without."""
        padded = self.texts.filter(matches(self.texts, r"^0\d+$")).to_pylist()
        written = set(self.texts.to_pylist()) if padded else set()
        return any(len(text) > 3 or tidy(text) in written for text in padded)

    def _are_dates(self) -> bool:
        spelt, known = self._spelt, self.known
        is_named = bool(_NAME_OF_A_DATE.search(words_of(self.name)))
        # The pattern takes long to compile, and a table may have thousands of columns.
        if self.share == 1 and known.max() < 10_000 and not is_named:
            return False
        if spelt.share(matches(spelt.texts, r"\d.*\d")) < MOSTLY:
            return False
        if spelt.share(matches(spelt.texts, f"(?i)^({_DATE})$")) >= MOSTLY:
            return True
        if self.share < MOSTLY:
            return is_named and spelt.share(matches(spelt.texts, r"\d\D+\d")) >= MOSTLY
        if is_named:
            return bool(np.median(known) >= 10_000)
        first, last = _SERIAL_DATES
        return self.distinct > FEW_VALUES and first <= known.min() and known.max() <= last
