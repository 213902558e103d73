"""Dialogues as a causal model's tokens, by its own chat template."""

import inspect
import json
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

import torch
from jinja2 import TemplateError
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from peerward.core.errors import brief
from peerward.data.conversations import Dialogue, Message, Unusable
from peerward.tasks.base import Data, training_order, training_steps

# Hugging Face models leave a label of this value out of their loss.
IGNORED = -100
_PLAIN_TEMPLATE = (
    "{% for m in messages %}{{ m.role | capitalize }}:\n{{ m.content }}"
    "{{ eos_token if m.role == 'assistant' }}\n{% endfor %}"
    "{% if add_generation_prompt %}Assistant:\n{% endif %}"
)


def plain_template(tokenizer: Any) -> str:
    """For a model that has none. It begins a text as the tokenizer itself would."""
    return "{{ bos_token }}" * _adds_bos(tokenizer) + _PLAIN_TEMPLATE


def _adds_bos(tokenizer: Any) -> bool:
    with_it, without = (
        tokenizer("a", add_special_tokens=add)["input_ids"] for add in (True, False)
    )
    return with_it[:1] == [tokenizer.bos_token_id] and with_it[: len(without) + 1][1:] == without


class Chat:
    """Turns dialogues into tokens. `limit` counts those beyond the template's own."""

    def __init__(self, tokenizer: Any, limit: int) -> None:
        self.tokenizer, self._template = tokenizer, str(tokenizer.chat_template)
        self._reserved = inspect.signature(tokenizer.apply_chat_template).parameters.keys() - {
            "tools",
            "documents",
        }
        self.limit = limit + len(self.prompt(Dialogue.of("")))

    def shows(self, key: str) -> bool:
        """Whether the template reads this field of a message, or this argument."""
        return key in self._template

    def prompt(self, dialogue: Dialogue) -> list[int]:
        if not dialogue.turns:
            first = self.tokenizer.bos_token_id
            return [self.tokenizer.eos_token_id if first is None else first]
        return self._ids(self._rendered(dialogue.turns, dialogue, add_generation_prompt=True))

    def tokens(self, dialogue: Dialogue) -> tuple[list[int], list[int]]:
        """The ids of the whole, and their labels. Each answer is encoded apart from what comes
        before it, as in generation."""
        if not dialogue.turns:
            ids = [*self._ids(dialogue.answer.text), self.tokenizer.eos_token_id]
            return self.prompt(dialogue) + ids, [IGNORED, *ids]
        ids, labels, done = [], [], 0
        for part in self._exchanges(dialogue):
            prompt, answer = self._texts(part)
            context, learnt = self._ids(prompt[done:]), self._ids(answer)
            ids += context + learnt
            labels += [IGNORED] * len(context) + learnt
            done = len(prompt) + len(answer)
        return ids, labels

    def rows(self, dialogue: Dialogue) -> tuple[list[Dialogue], int]:
        """What to train on for all its answers that begin within the limit, and how many do not.

        That is one row, unless the template shows an earlier answer otherwise than the last one, as
        those of reasoning models do. Such an answer ends a row of its own.
        """
        if not dialogue.turns:
            return [dialogue], 0
        parts, rows, before = self._exchanges(dialogue), list[Dialogue](), ""
        first = 0
        for count, part in enumerate(parts):
            prompt, answer = self._texts(part)
            if len(self._ids(prompt)) >= self.limit:
                return rows, len(parts) - count
            if rows and prompt.startswith(before):
                rows.pop()
            else:
                first = len(part.turns)
            turns = (
                replace(t, is_learnt=t.is_learnt and at >= first) for at, t in enumerate(part.turns)
            )
            rows.append(replace(part, turns=tuple(turns)))
            before = prompt + answer
        return rows, 0

    def fits_whole(self, dialogue: Dialogue) -> bool:
        return len(self.tokens(dialogue)[0]) <= self.limit

    def batch(self, dialogues: Sequence[Dialogue], cut: bool = True) -> dict[str, Any]:
        ids, labels = zip(*map(self.tokens, dialogues), strict=True)

        def padded(rows: Sequence[list[int]], value: int) -> Tensor:
            kept = [torch.tensor(row[: self.limit if cut else None]) for row in rows]
            return pad_sequence(kept, batch_first=True, padding_value=value)

        return {
            "input_ids": padded(ids, self.tokenizer.pad_token_id),
            "attention_mask": padded([[1] * len(row) for row in ids], 0),
            "labels": padded(labels, IGNORED),
            "dialogues": list(dialogues),
        }

    def _exchanges(self, dialogue: Dialogue) -> list[Dialogue]:
        """The dialogue up to each answer that is learnt."""
        turns = dialogue.turns
        earlier = (
            Dialogue(turns[:at], t, dialogue.arguments) for at, t in enumerate(turns) if t.is_learnt
        )
        return [*earlier, dialogue]

    def _texts(self, dialogue: Dialogue) -> tuple[str, str]:
        """The prompt and the answer, as the template shows them."""
        prompt = self._rendered(dialogue.turns, dialogue, add_generation_prompt=True)
        whole = self._rendered((*dialogue.turns, dialogue.answer), dialogue)
        if whole.startswith(prompt):
            return prompt, whole[len(prompt) :].rstrip()
        # Some templates begin a new answer otherwise than they show a finished one.
        if not dialogue.answer.fields:
            return prompt, dialogue.answer.text + self.tokenizer.eos_token
        shared = sum(takewhile(bool, map(operator.eq, prompt, whole)))
        return whole[:shared], whole[shared:].rstrip()

    def _rendered(self, turns: Sequence[Message], of: Dialogue, **options: bool) -> str:
        # A file may set the template's variables, and must not replace the template itself.
        arguments = {key: value for key, value in of.arguments.items() if key not in self._reserved}
        if not self.shows("tool_calls"):
            turns = list(map(_with_calls_as_text, turns))
        if "tools" in arguments and not self.shows("tools"):
            turns = _with_tools_as_text(turns, arguments.pop("tools"))
        messages = [{**turn.fields, "role": turn.role, "content": turn.text} for turn in turns]
        try:
            return self.tokenizer.apply_chat_template(
                messages, tokenize=False, **arguments, **options
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise Unusable(
                f"are refused by the model's chat template ({brief(str(error), 200)})"
            ) from None

    def _ids(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False)["input_ids"]


def _with_calls_as_text(turn: Message) -> Message:
    """For a template that knows no tools. The tags are those of the Hermes and Qwen models."""
    if turn.role == "tool":
        return Message("user", f"<tool_response>\n{turn.text}\n</tool_response>")
    calls = (_json(call["function"]) for call in turn.fields.get("tool_calls", ()))
    texts = [turn.text, *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]
    return replace(turn, text="\n".join(filter(None, texts)))


def _with_tools_as_text(
    turns: Sequence[Message], tools: Sequence[Mapping[str, Any]]
) -> list[Message]:
    listing = "\n".join(["<tools>", *map(_json, tools), "</tools>"])
    return [replace(turns[0], text=f"{listing}\n{turns[0].text}"), *turns[1:]]


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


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
