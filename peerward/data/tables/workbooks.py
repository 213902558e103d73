"""A sheet of an Excel or OpenDocument workbook, as a table."""

from collections.abc import Sequence
from pathlib import Path

import python_calamine as calamine

from peerward.core.errors import InputError, listed, unknown
from peerward.data.options import Column, DataOptions
from peerward.data.tables import grid
from peerward.data.tables.table import Table, column_key, text_cells

WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
MAX_BYTES = 256 << 20


def read_workbook(path: Path, options: DataOptions, wanted: Sequence[Column]) -> Table:
    names = grid.names_wanted(wanted, options)
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is past the limit of {MAX_BYTES:,} bytes. Save it as CSV.")
        with calamine.CalamineWorkbook.from_path(path) as book:
            sheet = _sheet(path, book, options, names)
            rows = _rows(sheet, options)
            if path.suffix.lower() != ".ods":
                _fill_merged(rows, book.get_sheet_by_name(sheet.name, load_merged_cells=True))
    except (calamine.CalamineError, OSError) as error:
        raise InputError(f"Cannot read {path} as a workbook: {error}. Save it again.") from None
    top = grid.header_among(rows[: grid.HEAD], names)[2]
    header, has_header = grid.header_of(rows[top] if rows else [], names, options)
    first = top + has_header
    columns = [
        text_cells(name, [row[at] for row in rows[first:]]) for at, name in enumerate(header)
    ]

    def where(at: int) -> str:
        return f"{path}, sheet {sheet.name!r}, row {first + at + 1}"

    return grid.table_of(path, columns, where, has_header, options)


def _rows(
    sheet: calamine.CalamineSheet, options: DataOptions, count: int | None = None
) -> list[list[str]]:
    rows = sheet.to_python(skip_empty_area=False, nrows=count)
    return [[grid.as_text(cell, options) or "" for cell in row] for row in rows]


def _fill_merged(rows: list[list[str]], sheet: calamine.CalamineSheet) -> None:
    """A cell that is merged downward, such as a patient's beside their visits, is in each row."""
    for (top, left), (bottom, _) in sheet.merged_cell_ranges:
        for row in rows[top + 1 : bottom + 1] if rows and left < len(rows[0]) else ():
            row[left] = rows[top][left]


def _sheet(
    path: Path, book: calamine.CalamineWorkbook, options: DataOptions, names: set[str]
) -> calamine.CalamineSheet:
    """The one that is set, or else the only visible one whose header names the most columns."""
    if options.sheet is not None:
        known: dict[str | int, str] = dict(enumerate(book.sheet_names))
        known |= {column_key(name): name for name in book.sheet_names}
        if not (name := known.get(column_key(str(options.sheet))) or known.get(options.sheet)):
            raise unknown(f"task.sheet of {path}:", options.sheet, book.sheet_names)
        return book.get_sheet_by_name(name, load_merged_cells=False)
    shown = (s for s in book.sheets_metadata if s.visible == calamine.SheetVisibleEnum.Visible)
    sheets = [book.get_sheet_by_name(each.name, load_merged_cells=False) for each in shown]
    fits = [grid.header_among(_rows(sheet, options, grid.HEAD), names) for sheet in sheets]
    scores = [(named, width > 0) for named, width, _ in fits]
    best = [sheet for sheet, score in zip(sheets, scores, strict=True) if score == max(scores)]
    if len(best) != 1:
        found = listed(repr(sheet.name) for sheet in best)
        raise InputError(f"{path} has the sheets {found}. Name the one to read in task.sheet.")
    return best[0]
