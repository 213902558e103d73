"""Every row, and how `--only` selects among them."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from peerward.core.errors import InputError
from ward import honest_rows, job_rows, small_table_rows, sweep_rows
from ward.row import Row

DEFAULT_GROUPS = ("jobs", "honest", "gtsrb")
GROUPS = (*DEFAULT_GROUPS, "more", "held-out")


def all_rows() -> list[Row]:
    rows = [*job_rows.rows(), *honest_rows.rows(), *sweep_rows.rows(), *small_table_rows.rows()]
    return sorted(rows, key=lambda row: GROUPS.index(row.group))


def selected(patterns: Sequence[str]) -> list[Row]:
    """The rows that match any of these groups or globs."""
    rows = all_rows()
    for pattern in patterns:
        if not any(_matches(row, pattern) for row in rows):
            raise InputError(f"No row matches '{pattern}'. --list shows the rows of a group.")
    return [row for row in rows if any(_matches(row, pattern) for pattern in patterns)]


def _matches(row: Row, pattern: str) -> bool:
    if pattern == row.group:
        return True
    # A glob such as */clean must not run a held-out row by accident.
    if row.group not in DEFAULT_GROUPS and not pattern.startswith(f"{row.group}/"):
        return False
    return fnmatchcase(row.name, pattern)
