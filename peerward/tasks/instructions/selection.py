"""Picks the conversations that a model can learn from, and says what is left out and why."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from peerward.core.errors import InputError, brief, listed
from peerward.data.conversations import Conversations, Dialogue, Message, Unusable
from peerward.data.options import Column, Reading
from peerward.data.tables.table import Table, column_key
from peerward.tasks.instructions.dialogues import Chat


class Selection:
    """`dialogues` has what is trained on for each row that has been found usable."""

    def __init__(
        self, table: Table, chat: Chat, whole_rows: bool, ignore: Sequence[Column]
    ) -> None:
        self._table, self._chat, self._whole_rows = table, chat, whole_rows
        ignored = set(map(table.column, ignore))
        kept = [cells for cells in table.columns if cells.name and cells not in ignored]
        self._cells = {column_key(cells.name): cells.data.to_pylist() for cells in kept}
        self._reader, self._fields = Conversations(), set[str]()
        self._skipped = defaultdict[str, list[int]](list)
        self.dialogues: dict[int, list[Dialogue]] = {}

    def usable(self, rows: np.ndarray, reading: Reading) -> np.ndarray:
        """The rows that take part in the split. Raises if there are rows and none is usable."""
        for row in rows:
            try:
                self.dialogues[row] = self._learnt(row)
            except Unusable as reason:
                self.dialogues[row] = []
                self._skipped[str(reason)].append(row)
        if len(rows) and not any(self.dialogues[row] for row in rows):
            raise InputError(
                f"{self._table.path} has no usable row: they {listed(self._skipped)}. It needs the "
                "column 'messages' or 'conversations', or 'instruction' or 'prompt' with 'output', "
                "'response', 'completion' or 'chosen', and task.max_tokens must be longer than a "
                f"prompt. Its columns: {listed(map(brief, self._cells))}."
            )
        counts = self._was_usable if reading.earlier is not None else self.dialogues.__getitem__
        return rows[np.array([bool(counts(row)) for row in rows], bool)]

    def prompts(self) -> list[Dialogue]:
        """Each row up to its last answer, or the whole of it if it does not end with one."""
        found = []
        for row in self._table.rows:
            try:
                messages, arguments = self._read(row)
                if len(messages) == 1:
                    messages = [replace(messages[0], role="user", is_learnt=False)]
                if not messages or not messages[0].text + messages[-1].text:
                    raise Unusable("have no prompt")
                turns = messages[:-1] if messages[-1].role == "assistant" else messages
                found.append(Dialogue(tuple(turns), Message("assistant", ""), arguments))
                if len(self._chat.prompt(found[-1])) >= self._chat.limit:
                    raise Unusable("are longer than task.max_tokens")
            except Unusable as reason:
                raise InputError(
                    f"{self._table.where(row)}: rows that {reason} get no answer."
                ) from None
        return found

    def notes(self, used: Collection[object]) -> list[str]:
        """`used` are columns that serve for something else."""
        total, notes = len(self.dialogues), []
        for reason, rows in self._skipped.items():
            count = f"{len(rows):,} of {total:,} rows"
            notes.append(f"{count} {reason}, and are left out: {self._table.where(rows[0])}, …")
        notes += [f"There are {n:,} {what}." for what, n in self._reader.remarks.items() if n]
        taken = self._reader.used | {column_key(str(each)) for each in used}
        if unused := [
            cells.name for cells in self._table.columns if column_key(cells.name) not in taken
        ]:
            notes.append(f"Columns that are not learnt from: {listed(unused, len(unused))}.")
        hidden = sorted(key for key in self._fields if not self._chat.shows(key))
        if as_text := [key for key in hidden if key in ("tools", "tool_calls")]:
            notes.append(
                f"The chat template has no {listed(as_text)}, so they are JSON in the text."
            )
        if rest := [key for key in hidden if key not in as_text]:
            notes.append(f"Fields that the chat template does not use: {listed(rest, len(rest))}.")
        return notes

    def _read(self, row: int) -> tuple[list[Message], dict[str, object]]:
        try:
            return self._reader.read({key: cells[row] for key, cells in self._cells.items()})
        except (InputError, RecursionError) as error:
            raise InputError(f"{self._table.where(row)}: {error}") from None

    def _learnt(self, row: int) -> list[Dialogue]:
        messages, arguments = self._read(row)
        self._fields.update(arguments, *(message.fields for message in messages))
        is_plain = len(messages) == 1 and messages[0].role == "assistant"
        asked = next(
            (at for at, m in enumerate(messages) if m.role != "assistant" and m.text), None
        )
        for at, message in enumerate(messages):
            has_prompt = is_plain or (asked is not None and at > asked)
            has_answer = message.text or "tool_calls" in message.fields
            messages[at] = replace(
                message, is_learnt=bool(message.is_learnt and has_prompt and has_answer)
            )
        if not (ends := [at for at, message in enumerate(messages) if message.is_learnt]):
            raise Unusable("have no prompt or no answer to learn")
        found, lost = self._chat.rows(
            Dialogue(tuple(messages[: ends[-1]]), messages[ends[-1]], arguments)
        )
        if self._whole_rows and (lost or not all(map(self._chat.fits_whole, found))):
            raise Unusable("are longer than task.max_tokens")
        if not found:
            raise Unusable("would lose their whole answer to task.max_tokens")
        self._reader.remarks["later answers past task.max_tokens, which are not learnt"] += lost
        return found

    def _was_usable(self, row: int) -> bool:
        """Whether an earlier release, which learnt a row's last answer and knew no tools, counted
        it when it made the split."""
        try:
            turns = [Message(each.role, each.text) for each in self._read(row)[0]]
            last = max((at for at, each in enumerate(turns) if each.role == "assistant"), default=0)
            if not last or not turns[last].text or not any(each.text for each in turns[:last]):
                return False
            bare = Dialogue(tuple(turns[:last]), turns[last])
            is_short = len(self._chat.prompt(bare)) < self._chat.limit
            return self._chat.fits_whole(bare) if self._whole_rows else is_short
        except Unusable:
            return False
