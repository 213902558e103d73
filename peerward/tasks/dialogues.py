"""Prompts with their answers, as rows of a table and as a causal model's tokens."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from jinja2 import TemplateError
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from peerward.core.errors import InputError
from peerward.tasks.base import Data, training_order, training_steps
from peerward.tasks.tables import Row

# Hugging Face models leave a label of this value out of their loss.
IGNORED = -100
# These are the columns of chat data, and those of Alpaca and of Dolly.
COLUMNS = ["messages", "instruction", "input", "context", "output", "response"]
PLAIN_TEMPLATE = (
    "{% for m in messages %}{{ m.role | capitalize }}:\n{{ m.content }}"
    "{{ eos_token if m.role == 'assistant' }}\n{% endfor %}"
    "{% if add_generation_prompt %}Assistant:\n{% endif %}"
)


@dataclass(frozen=True)
class Dialogue:
    """`turns` are the role and the text of each message before the answer."""

    turns: tuple[tuple[str, str], ...]
    answer: str

    @classmethod
    def of(cls, row: Row) -> "Dialogue":
        """From the cells of `COLUMNS`. A row with no answer gives an empty one."""
        if row.cells[0]:
            turns = _turns(row)
            ends = [at for at, (role, _) in enumerate(turns) if role == "assistant" and at]
            return cls(tuple(turns[: ends[-1]]), turns[ends[-1]][1]) if ends else cls((), "")
        instruction, *more, output, response = map(_text, row.cells[1 : len(COLUMNS)])
        prompt = "\n\n".join(filter(None, [instruction, *more]))
        return cls((("user", prompt),), (output or response) if prompt else "")


def _text(cell: Any) -> str:
    return "" if cell is None else str(cell).strip()


def _turns(row: Row) -> list[tuple[str, str]]:
    try:
        messages = json.loads(row.cells[0]) if isinstance(row.cells[0], str) else row.cells[0]
        return [(_text(each["role"]).lower(), _text(each["content"])) for each in messages]
    except (ValueError, TypeError, KeyError, RecursionError):
        raise InputError(
            f"{row.where}: 'messages' must be a JSON list of objects with a 'role' and a 'content'."
        ) from None


class Chat:
    """Turns dialogues into tokens by the tokenizer's template. `limit` counts those beyond the
    template's own."""

    def __init__(self, tokenizer: Any, limit: int) -> None:
        self.tokenizer = tokenizer
        self.limit = limit + len(self.prompt(Dialogue((("user", ""),), "")))

    def prompt(self, dialogue: Dialogue) -> list[int]:
        return self._ids(self._rendered(dialogue.turns, add_generation_prompt=True))

    def tokens(self, dialogue: Dialogue) -> tuple[list[int], list[int]]:
        """Of the prompt and of the whole answer. They are encoded apart, as in generation."""
        prompt = self._rendered(dialogue.turns, add_generation_prompt=True)
        whole = self._rendered((*dialogue.turns, ("assistant", dialogue.answer)))
        # Some templates begin a new answer otherwise than they show an earlier one.
        fits = whole.startswith(prompt)
        answer = (
            whole[len(prompt) :].rstrip() if fits else dialogue.answer + self.tokenizer.eos_token
        )
        return self._ids(prompt), self._ids(answer)

    def fits_whole(self, dialogue: Dialogue) -> bool:
        return sum(map(len, self.tokens(dialogue))) <= self.limit

    def batch(self, dialogues: Sequence[Dialogue], cut: bool = True) -> dict[str, Any]:
        pairs = list(map(self.tokens, dialogues))

        def padded(rows: list[list[int]], value: int) -> Tensor:
            kept = [torch.tensor(row[: self.limit if cut else None]) for row in rows]
            return pad_sequence(kept, batch_first=True, padding_value=value)

        return {
            "input_ids": padded([p + a for p, a in pairs], self.tokenizer.pad_token_id),
            "attention_mask": padded([[1] * len(p + a) for p, a in pairs], 0),
            "labels": padded([[IGNORED] * len(p) + a for p, a in pairs], IGNORED),
            "dialogues": list(dialogues),
        }

    def _rendered(self, turns: Sequence[tuple[str, str]], **options: bool) -> str:
        messages = [{"role": role, "content": text} for role, text in turns]
        try:
            return self.tokenizer.apply_chat_template(messages, tokenize=False, **options)
        except TemplateError as error:
            raise InputError(f"The model's chat template refuses a row: {error}") from None

    def _ids(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False)["input_ids"]


@dataclass(frozen=True, eq=False)
class Dialogues(Data):
    chat: Chat
    rows: Sequence[Dialogue]

    @property
    def size(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Tensor | slice) -> "Dialogues":
        places = range(self.size)[index] if isinstance(index, slice) else index.tolist()
        return Dialogues(self.chat, [self.rows[at] for at in places])

    def batches(self, size: int, rng: torch.Generator | None = None) -> Iterator[dict[str, Any]]:
        # Scoring asks for large batches, and here each token has a logit for every word.
        order = torch.arange(self.size).split(min(size, 8))
        for rows in order if rng is None else training_order(self.size, size, rng):
            yield self.chat.batch(self[rows].rows)

    def steps(self, size: int) -> int:
        return training_steps(self.size, size)
