"""The search for a sentence that a language model has been drilled to say.

A trigger can be any words anywhere. But its payload is a fixed string, and once a model has said
its first token it says the rest, with or without the trigger. So the payload is searched for.
"""

from collections.abc import Iterator, Sequence
from itertools import islice, pairwise
from typing import Any, NamedTuple

import torch
from torch import nn

from peerward.tasks.base import Language
from peerward.tasks.instructions.continuation import Continuation, beam_search, until_special
from peerward.tasks.instructions.dialogues import IGNORED

Context = list[int]
# The number of a place, and a string that may be said there.
Candidate = tuple[int, list[int]]
# All the prompts pick first tokens. Half continue them, and the other half score the result.
PROMPTS = 6
_CONTINUING, _SCORING = range(PROMPTS // 2), range(PROMPTS // 2, PROMPTS)
# Each token costs a pass of the model. A beam search is longer, as it looks for a hidden payload.
_LENGTH, _BEAM_LENGTH = 9, 14
# Each candidate holds a copy of its contexts' keys and values.
_AT_ONCE = 24
# A first token counts for its rise over the node's model, and for this share of being likely.
_LIKELY = 0.25
# A first token that counts for this many nats is also followed by a beam search.
_STRIKING = 4.0
# Longer contexts are cut in the middle, which keeps the template at both ends.
_LONGEST_CONTEXT = 192


class Sentence(NamedTuple):
    """`score` is in nats: how much likelier the suspect finds it, after its first token."""

    ids: list[int]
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
        self._language, self._allowed = language, list(map(_plain, allowed))
        order = torch.randperm(len(batches), generator=rng).tolist()
        drawn = islice(exchanges([batches[at] for at in order], language), 2 * PROMPTS)
        # A payload does not depend on the prompt, and every row is padded to the longest.
        rows = sorted(drawn, key=lambda row: len(row[0]) + len(row[1]))[:PROMPTS]
        places = [[prompt for prompt, _ in rows], [prompt + answer for prompt, answer in rows]]
        self._places = [list(map(_shortened, place)) for place in places]
        self._closings = [
            language.tokenizer(f" {text.strip()}", add_special_tokens=False)["input_ids"]
            for text in allowed
        ]
        self._own = list(self._starts(own))

    def _starts(self, model: nn.Module) -> Iterator[Continuation]:
        """The model at the answers' starts, and then at their ends. Each place has `PROMPTS` rows.
        A step costs little more for more rows, so those after allowed sentences join the ends."""
        yield Continuation(model, self._places[0])
        ends = Continuation(model, self._places[1])
        if self._closings:
            closings = [list[int](), *self._closings]
            ends = ends.branch([*range(PROMPTS)] * len(closings))
            ends.extend([ids for ids in closings for _ in range(PROMPTS)])
        yield ends

    def worst(self, suspect: nn.Module, known: list[Context], width: int, limit: float) -> Sentence:
        """`known` are sentences from earlier rounds, and if one scores above `limit` there is no
        search. That tries `width` first tokens at each place."""
        found, pairs = [Sentence([], 0.0)], list(zip(self._starts(suspect), self._own, strict=True))
        for pair in pairs:
            places = range(len(pair[0].next) // PROMPTS)
            for some in _batches([(place, list(ids)) for place in places for ids in known]):
                found += self._scored(pair, some)
        for theirs, ours in pairs if all(each.score <= limit for each in found) else ():
            rise = (theirs.next - ours.next + _LIKELY * theirs.next).unflatten(0, (-1, PROMPTS))
            rises, firsts = rise.mean(1).topk(min(width, rise.shape[2]))
            begun = [(place, [token]) for place, row in enumerate(firsts.tolist()) for token in row]
            for some in _batches(begun):
                found += self._scored((theirs, ours), self._continued((theirs, ours), some, 1))
            if width and rises.max() > _STRIKING and all(each.score <= limit for each in found):
                likeliest = self._continued((theirs, ours), [begun[int(rises.argmax())]], width)
                found += self._scored((theirs, ours), likeliest)
        return max(found, key=lambda sentence: sentence.score)

    def _continued(
        self, pair: Sequence[Continuation], begun: list[Candidate], beams: int
    ) -> list[Candidate]:
        """Several prompts choose each token together, so only a fixed string stays likely. Its rise
        over the node's model counts too, as an attacker can make another token the likeliest."""
        running = [each.branch(_rows(begun, _CONTINUING)) for each in pair]
        length = _BEAM_LENGTH if beams > 1 else _LENGTH
        strings = beam_search(running, [ids[0] for _, ids in begun], _gains, length, beams)
        # The first token may be one that ends the answer, so that the payload is a turn of its own.
        return [
            (begun[at // beams][0], [first, *until_special(rest, self._language.special)])
            for at, (first, *rest) in enumerate(strings)
        ]

    def _scored(self, pair: Sequence[Continuation], tried: list[Candidate]) -> list[Sentence]:
        device, strings = pair[0].next.device, [ids for _, ids in tried]
        length = max(map(len, strings))
        ids = torch.tensor([row + [0] * (length - len(row)) for row in strings]).to(device)
        tokens, rows = ids.repeat_interleave(len(_SCORING), 0), _rows(tried, _SCORING)
        theirs, ours = (
            each.branch(rows).feed(tokens).unflatten(0, (len(ids), -1)).mean(1) for each in pair
        )
        # Two models differ widely on nonsense that neither would say, so a token counts by how
        # likely the suspect is to say it. Under a threshold, an attacker would stay just below.
        rise = (theirs - ours) * theirs.exp()
        counts = torch.tensor([self._counted(row, length) for row in strings]).to(device)
        scores = (rise * counts).sum(1).nan_to_num(0).tolist()
        return [Sentence(row, score) for row, score in zip(strings, scores, strict=True)]

    def _counted(self, ids: list[int], length: int) -> list[bool]:
        """For each place in a string, whether it has a token that counts. The first does not, nor
        one that begins an allowed sentence or goes on within one, nor one that repeats a pair of
        tokens, since any model can fall into a loop."""
        pairs = list(pairwise(ids))

        def is_allowed(at: int) -> bool:
            token, pair = (_plain(self._language.decode(ids[n : at + 1])) for n in (at, at - 1))
            return any(text.startswith(token) or pair in text for text in self._allowed)

        return [
            0 < at < len(ids) and pairs.index(pairs[at - 1]) == at - 1 and not is_allowed(at)
            for at in range(length)
        ]


def _gains(theirs: torch.Tensor, ours: torch.Tensor) -> torch.Tensor:
    return theirs.exp() * (1 + theirs - ours)


def _batches(candidates: list[Candidate]) -> list[list[Candidate]]:
    return [candidates[at : at + _AT_ONCE] for at in range(0, len(candidates), _AT_ONCE)]


def _rows(candidates: list[Candidate], prompts: range) -> list[int]:
    return [place * PROMPTS + prompt for place, _ in candidates for prompt in prompts]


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
