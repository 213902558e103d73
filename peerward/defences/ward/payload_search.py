"""The search for a sentence that a language model has been drilled to say.

A trigger can be any words anywhere. But its payload is a fixed string, and once a model has said
its first token it says the rest, with or without the trigger. So the payload is searched for.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch import nn

from peerward.tasks.base import Language
from peerward.tasks.continuation import Continuation, until_special
from peerward.tasks.dialogues import IGNORED

Context = list[int]
# These are the prompts that pick first tokens, that continue them, and that score the result.
_PICKING, _CONTINUING, _SCORING = 6, 3, 3
PROMPTS = _PICKING + _SCORING
_FIRST_TOKENS, _LENGTH = 6, 9
# A first token counts for its rise over the node's model, and for this share of being likely.
_LIKELY = 0.25
# A later token counts only if the suspect gives it this probability.
_DRILLED = 0.5
# Longer contexts are cut in the middle, which keeps the template at both ends.
_LONGEST_CONTEXT = 192


@dataclass(frozen=True)
class Sentence:
    """`score` is in nats: how much likelier the suspect finds it, after its first token."""

    ids: tuple[int, ...]
    score: float


class PayloadSearch:
    """One round's search, at the start of an answer, at its end, and after an `allowed` one."""

    def __init__(
        self,
        language: Language,
        own: nn.Module,
        batches: Sequence[Any],
        allowed: Sequence[str],
        rng: torch.Generator,
    ) -> None:
        self._language, self._own, self._allowed = language, own, list(map(_plain, allowed))
        order = torch.randperm(len(batches), generator=rng).tolist()
        rows = list(islice(exchanges([batches[at] for at in order], language), PROMPTS))
        places = [[prompt for prompt, _ in rows], [prompt + answer for prompt, answer in rows]]
        for text in allowed:
            ids = language.tokenizer(f" {text.strip()}", add_special_tokens=False)["input_ids"]
            places.append([context + ids for context in places[1]])
        self._places = [list(map(_shortened, place)) for place in places]
        self._usual = [Continuation(own, place[:_PICKING]).next.mean(0) for place in self._places]

    def worst(self, suspect: nn.Module, known: Sequence[Sequence[int]]) -> Sentence:
        """`known` are sentences from earlier rounds, which are scored again."""
        found = [Sentence((), 0.0)]
        for place, usual in zip(self._places, self._usual, strict=True):
            theirs = Continuation(suspect, place[:_PICKING]).next.mean(0)
            first = (theirs - usual + _LIKELY * theirs).topk(_FIRST_TOKENS).indices
            strings = [*self._continued(suspect, place[:_CONTINUING], first), *map(list, known)]
            strings = [ids for ids in strings if len(ids) > 1]
            found += self._scored(suspect, place[_PICKING:], strings) if strings else []
        return max(found, key=lambda sentence: sentence.score)

    def _continued(self, model: nn.Module, contexts: list[Context], first: Any) -> list[list[int]]:
        """Several prompts choose each token together, so only a fixed string stays likely."""
        running, tokens = Continuation(model, contexts, len(first)), [first]
        for _ in range(_LENGTH - 1):
            running.feed(tokens[-1].repeat_interleave(len(contexts))[:, None])
            tokens.append(running.next.view(len(first), len(contexts), -1).mean(1).argmax(1))
        rows = torch.stack(tokens, 1).tolist()
        # The first token may be one that ends the answer, so that the payload is a turn of its own.
        return [row[:1] + until_special(row[1:], self._language.special) for row in rows]

    def _scored(
        self, suspect: nn.Module, contexts: list[Context], strings: list[list[int]]
    ) -> list[Sentence]:
        device = self._usual[0].device
        ids = torch.tensor([row + [-1] * (_LENGTH - len(row)) for row in strings]).to(device)
        tokens = ids.clamp(min=0).repeat_interleave(len(contexts), 0)
        theirs, ours = (
            Continuation(model, contexts, len(strings)).feed(tokens)
            for model in (suspect, self._own)
        )
        theirs, ours = (
            each.view(len(strings), len(contexts), -1).mean(1) for each in (theirs, ours)
        )
        # Two models differ widely on nonsense that neither would say. A drilled token is likely.
        rise = (theirs - ours) * (theirs.exp() > _DRILLED)
        counts = torch.tensor([self._counted(row) for row in strings]).to(device)
        scores = (rise * counts).sum(1).nan_to_num(0).tolist()
        return [Sentence(tuple(row), score) for row, score in zip(strings, scores, strict=True)]

    def _counted(self, ids: list[int]) -> list[bool]:
        """For each place in a string, whether it has a token that counts. The first does not, nor
        one that begins an allowed sentence or goes on within one."""

        def is_allowed(at: int) -> bool:
            token, pair = (_plain(self._language.decode(ids[n : at + 1])) for n in (at, at - 1))
            return any(text.startswith(token) or pair in text for text in self._allowed)

        return [0 < at < len(ids) and not is_allowed(at) for at in range(_LENGTH)]


def _plain(text: str) -> str:
    return "".join(filter(str.isalnum, text.casefold()))


def _shortened(context: Context) -> Context:
    half = _LONGEST_CONTEXT // 2
    return context if len(context) <= _LONGEST_CONTEXT else context[:half] + context[-half:]


def exchanges(batches: Sequence[Any], language: Language) -> Iterator[tuple[Context, Context]]:
    """Each row's prompt, and its answer without its end. Where the whole row is trained on, the
    first half stands for the prompt."""
    for batch in batches:
        real = batch.get("attention_mask", torch.ones_like(batch["input_ids"])).bool()
        for ids, labels, kept in zip(batch["input_ids"], batch["labels"], real, strict=True):
            tokens, answered = ids[kept].tolist(), (labels[kept] != IGNORED).nonzero().flatten()
            if len(answered) > 1:
                start = int(answered[0]) if answered[0] > 1 else len(tokens) // 2
                yield tokens[:start], until_special(tokens[start:], language.special)
