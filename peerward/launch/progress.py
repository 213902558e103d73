"""The live view of a run: a table on a terminal, and a plain line a round elsewhere."""

from typing import Self

from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from peerward.core.events import Unusual
from peerward.runs.notices import figures, in_words, left_out, notice, percent
from peerward.runs.record import Record

_ROWS_SHOWN = 15
_NOTICES = 40
# Notes of unusual states may take only this many of those, so that warnings still have room.
_UNUSUAL = 10


class Progress:
    def __init__(self, record: Record, title: str, quiet: bool) -> None:
        self._record, self._title = record, title
        self._console = Console(quiet=quiet, markup=False, highlight=False, soft_wrap=True)
        self._live = Live(
            console=self._console, auto_refresh=False, redirect_stdout=False, redirect_stderr=False
        )
        self._rows: list[dict[str, str]] = []
        self._said: set[str] = set()
        self._unusual = 0

    def __enter__(self) -> Self:
        if self._console.is_terminal:
            self._live.start()
        else:
            self._console.print(self._title)
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def say(self, text: str) -> None:
        """Each thing once, and only so many; the logs have them all."""
        if text not in self._said and len(self._said) < _NOTICES:
            self._said.add(text)
            self._console.print(text)

    def poll(self, gone: frozenset[int] = frozenset()) -> bool:
        """Shows what is new, and returns whether anything was. `gone` are not waited for."""
        record = self._record
        fresh = record.refresh()
        for event in fresh:
            if (text := notice(event)) and not any(text in said for said in self._said):
                self._unusual += isinstance(event, Unusual)
                if not isinstance(event, Unusual) or self._unusual <= _UNUSUAL:
                    self.say(f"round {event.round}: node {event.node} {text}")
        reached = [node.rounds_done for node in record.honest if node.id not in gone]
        while len(self._rows) < min(reached, default=0):
            number = len(self._rows) + 1
            row = {
                "round": f"{number}/{record.rounds}",
                **figures(record.scores(number)),
                "attack success": percent(record.attack_success(number)),
                **left_out(record.senders(number, "refused"), record.senders(number, "blocked")),
            }
            self._rows.append(row)
            if not self._console.is_terminal:
                self._console.print(in_words(row))
        if self._console.is_terminal and fresh:
            self._live.update(self._table(), refresh=True)
        return bool(fresh)

    def _table(self) -> Table:
        names = max(map(list, self._rows), key=len, default=[])
        in_percent = ("accuracy", "attack success")
        table = Table(box=None)
        for name in names:
            table.add_column(Text(f"{name} %" if name in in_percent else name))
        table.title, table.title_justify, table.min_width = self._title, "left", len(self._title)
        for row in self._rows[-_ROWS_SHOWN:]:
            table.add_row(*(row.get(name, "-") for name in names))
        return table
