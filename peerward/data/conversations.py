"""Conversations in the forms of OpenAI, ShareGPT, Alpaca, TRL and LLaMA-Factory."""

import ast
import json
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from peerward.core.errors import InputError, brief
from peerward.data.labels import tidy

_HISTORIES = ("messages", "conversations", "conversation")
_PROMPTS, _ANSWERS = ("prompt", "question"), ("output", "response", "completion", "answer")
_CONTENTS = ("content", "value", "refusal")
# A file must have one of these columns.
COLUMNS = (*_HISTORIES, *_PROMPTS, "instruction", "chosen", "chosen_messages", "input", "text")
_ROLES = dict.fromkeys(("human", "prompter"), "user") | {"developer": "system"}
_ROLES |= dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "bot"), "assistant")
_ROLES |= dict.fromkeys(("observation", "function", "function_response"), "tool")
_WEIGHTS = ("weight", "loss_weight", "loss", "train", "training")
_VERDICTS = dict.fromkeys(("true", "1", "yes", "good", "desirable"), True)
_VERDICTS |= dict.fromkeys(("false", "0", "no", "bad", "undesirable"), False)
_MEDIA = ("image", "images", "video", "videos", "audio", "audios")
_HAS_MEDIA = "hold pictures, sound or other parts that are no text"


class Unusable(Exception):
    """The message completes the sentence 'These rows …, and are left out'."""


@dataclass(frozen=True)
class Message:
    """`fields` are its other keys, such as `tool_calls`, as a chat template takes them."""

    role: str
    text: str
    is_learnt: bool = False
    fields: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Dialogue:
    """The messages before an answer, and the answer. With no `turns`, that is a plain text.
    `arguments` are for the template, such as its `tools`."""

    turns: tuple[Message, ...]
    answer: Message
    arguments: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, prompt: str, answer: str = "") -> "Dialogue":
        return cls((Message("user", prompt),), Message("assistant", answer, is_learnt=True))

    def saying(self, text: str) -> "Dialogue":
        """With this for its answer, which is then the only one that is learnt."""
        turns = tuple(replace(turn, is_learnt=False) for turn in self.turns)
        return Dialogue(turns, Message("assistant", text, is_learnt=True), self.arguments)


class Conversations:
    """Reads rows, given as cells by the names of their columns in lower case. It notes the columns
    that it has `used`, and counts the `remarks` that the user should hear of."""

    def __init__(self) -> None:
        self.used, self.remarks = set[str](), Counter[str]()
        self._row: Mapping[str, Any] = {}

    def read(self, row: Mapping[str, Any]) -> tuple[list[Message], dict[str, Any]]:
        """Its messages and its arguments for the template. Raises Unusable, or an InputError."""
        self._row = row
        if any(_decoded(row.get(key)) for key in _MEDIA):
            raise Unusable(_HAS_MEDIA)
        if isinstance(request := _decoded(row.get("input")), dict) and "messages" in request:
            # This is OpenAI's form for preferences.
            self._row = {**row, "input": None, **request, "chosen": row.get("preferred_output")}
            self.used |= {"input", "preferred_output"}
        messages = self._messages()
        if (system := self._text("system", "system_prompt")) and messages:
            messages = [Message("system", system), *(m for m in messages if m.role != "system")]
        key = next((key for key in ("label", "kto_tag") if tidy(row.get(key)) in _VERDICTS), "")
        if key and len(messages) > 1:
            is_good = _VERDICTS[tidy(self._take(key))]
            self.remarks[f"answers whose {key!r} is false, which are not learnt"] += not is_good
            messages = [*_as_context(messages[:-1]), replace(messages[-1], is_learnt=is_good)]
        return messages, self._arguments()

    def _take(self, *keys: str) -> Any:
        """The first of these cells that is not empty."""
        present = [key for key in keys if key in self._row]
        key = next((key for key in present if self._row[key] not in (None, "")), None)
        self.used.update([key] if key else present)
        return self._row[key] if key else None

    def _text(self, *keys: str) -> str:
        return _text(self._take(*keys))

    def _messages(self) -> list[Message]:
        """Of a pair of answers, the chosen one alone is learnt."""
        chosen = self._as_messages(self._take("chosen", "chosen_messages"), "assistant")
        if chosen and chosen[0].role != "assistant":
            return [*_as_context(chosen[:-1]), chosen[-1]]
        if (history := self._take(*_HISTORIES)) is not None:
            prompt = self._as_messages(history, None)
            if not chosen:
                return prompt
            prompt = prompt[:-1] if prompt and prompt[-1].role == "assistant" else prompt
        elif self._take("instruction") is not None or {"output", "input"} <= self._row.keys():
            parts = [self._text(key) for key in ("instruction", "input", "context")]
            prompt = [*self._history(), Message("user", "\n\n".join(filter(None, parts)))]
        else:
            prompt = _as_context(self._as_messages(self._take(*_PROMPTS), "user"))
        if chosen:
            return [*_as_context(prompt), *chosen]
        answer = self._as_messages(self._take(*_ANSWERS), "assistant")
        # A text that has a label is for a classifier.
        if not prompt and not answer and "label" not in self._row:
            return [Message("assistant", self._text("text"), is_learnt=True)]
        return [*prompt, *answer] if prompt else []

    def _history(self) -> list[Message]:
        """Alpaca's earlier exchanges, which are learnt too."""
        pairs = _decoded(self._take("history")) or []
        if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
            raise InputError("'history' must be a JSON list of pairs of a prompt and its answer.")
        exchanges = (Dialogue.of(*map(_text, pair)) for pair in pairs)
        return [message for each in exchanges for message in (*each.turns, each.answer)]

    def _as_messages(self, cell: Any, role: str | None) -> list[Message]:
        """A cell holds messages, or else one text of this `role`."""
        found = _decoded(cell)
        found = [found] if isinstance(found, dict) else found
        are_messages = isinstance(found, list) and all(_has(each, "role", "from") for each in found)
        # An answer may itself be JSON that has a key `role`.
        if are_messages and (not role or any(_has(e, *_CONTENTS, "tool_calls") for e in found)):
            return list(map(self._message, found))
        if role is None:
            raise InputError(
                f"{brief(cell)} must be a JSON list of objects with a 'role' and a 'content', or "
                "with 'from' and 'value'."
            )
        return [Message(role, _text(cell), role == "assistant")] if _text(cell) else []

    def _message(self, raw: dict[str, Any]) -> Message:
        fields = {str(key).lower(): value for key, value in raw.items() if value is not None}
        role = _text(fields.pop("role", None) or fields.pop("from", None)).strip().lower()
        contents = [fields.pop(key) for key in _CONTENTS if key in fields]
        content: Any = next((each for each in contents if each != ""), None)
        calls = _listed(fields.pop("tool_calls", None)) + _listed(fields.pop("function_call", None))
        if role == "function_call":
            role, content, calls = "assistant", None, _listed(content)
        texts = []
        for part in content if isinstance(content, list) else [content]:
            kind = (
                part.get("type", "text") if isinstance(part, dict) and part is not content else None
            )
            value = (
                part if kind is None else part.get("text") or part.get("value") or part.get(kind)
            )
            if kind in ("reasoning", "thinking"):
                fields["reasoning_content"] = value
            elif kind == "tool_call":
                calls += _listed(value)
            elif kind in (None, "text", "input_text", "output_text"):
                texts.append(
                    json.dumps(value, ensure_ascii=False) if isinstance(value, dict) else value
                )
            else:
                raise Unusable(_HAS_MEDIA)
        role = _ROLES.get(role, role)
        if role not in ("system", "user", "assistant", "tool"):
            self.remarks[f"messages whose role is {brief(role)}, which are not learnt"] += 1
        weights = {tidy(fields.pop(key)) for key in _WEIGHTS if key in fields}
        if role == "assistant" and weights - _VERDICTS.keys():
            self.remarks["answers with a weight other than 0 or 1, which count as 1"] += 1
        is_learnt = role == "assistant" and all(_VERDICTS.get(weight, True) for weight in weights)
        self.remarks["answers with a weight of 0, which are not learnt"] += (
            role == "assistant" and not is_learnt
        )
        fields |= {"tool_calls": list(map(_call, calls))} if calls else {}
        return Message(role, "\n".join(filter(None, map(_text, texts))), is_learnt, fields)

    def _arguments(self) -> dict[str, Any]:
        extra = _decoded(self._take("chat_template_kwargs"))
        tools = [
            tool if "function" in tool else {"type": "function", "function": tool}
            for tool in _listed(self._take("tools", "functions"))
        ]
        return (extra if isinstance(extra, dict) else {}) | ({"tools": tools} if tools else {})


def _has(each: Any, *keys: str) -> bool:
    return isinstance(each, dict) and any(str(key).lower() in keys for key in each)


def _as_context(messages: list[Message]) -> list[Message]:
    return [replace(message, is_learnt=False) for message in messages]


def _text(cell: Any) -> str:
    """Without the space around it, but for the indentation of its first line, as in code."""
    text = "" if cell is None else str(cell).encode(errors="replace").decode().rstrip()
    text = text.lstrip("\r\n")
    return text if text.startswith(("  ", "\t")) else text.lstrip()


def _decoded(cell: Any) -> Any:
    """A list or an object that is written as JSON, or as pandas writes it into a CSV cell."""
    if isinstance(cell, str) and cell.lstrip()[:1] in ("[", "{"):
        with suppress(ValueError, RecursionError):
            return json.loads(cell)
        if cell.lstrip().startswith(("[{'", "[['", "{'")):
            with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                return ast.literal_eval(cell.strip())
    return cell


def _listed(cell: Any) -> list[dict[str, Any]]:
    """Tools or their calls."""
    found = _decoded(cell) or []
    found = list(map(_decoded, found)) if isinstance(found, list) else [found]
    if not all(isinstance(each, dict) for each in found):
        raise Unusable("have a tool or a call that is no JSON object")
    return list(map(_without_nulls, found))


def _without_nulls(value: Any) -> Any:
    """Parquet gives every object the keys of all the others."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _call(raw: dict[str, Any]) -> dict[str, Any]:
    """OpenAI writes the arguments as text, and templates take them as an object."""
    function = raw.get("function", raw)
    if not isinstance(function, dict) or "name" not in function:
        raise Unusable("have a call that names no tool")
    call = {"name": function["name"], "arguments": _decoded(function.get("arguments", {}))}
    return {"type": "function", "function": call} | ({"id": raw["id"]} if "id" in raw else {})
