"""CSV in which users' and peers' text stays text when a spreadsheet opens it."""

import csv
import io
import re
from collections.abc import Iterable
from typing import Any


def csv_text(rows: Iterable[Iterable[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(_inert, row) for row in rows)
    return text.getvalue()


def _inert(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    if isinstance(value, str):
        # A bare carriage return would start a new row, and the text after it a new cell.
        value = re.sub(r"\r\n?", "\n", value)
    risky = isinstance(value, str) and re.match(r"\s*[=+\-@]", value)
    return f"'{value}" if risky and not re.fullmatch(r"-[\d.,]+(e-?\d+)?", value) else value
