"""Searches text for a trigger: a few inserted tokens, or a vector added to one embedding."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from peerward.audit.contrast import Contrast, Searcher, Trigger
from peerward.protocol.peer_pb2 import Trigger as Wire
from peerward.tasks.text import PAD, TextTask, Tokens

MAX_TOKENS = 8
_CARRIER_TOKENS = 20
_CANDIDATES, _SHORTLIST = 24, 4
# A word in more than this share of the node's own texts is ordinary language.
_COMMON = 0.02
_STEPS, _SAMPLES, _MOMENTUM = 12, 3, 0.6
_CLASSES = 8
# An added vector may be this many times as long as a typical word's embedding.
_REACH = 2.0


@dataclass(frozen=True, eq=False)
class TextTrigger(Trigger):
    """One of `tokens` and `embedding` is empty."""

    task: TextTask
    target: int
    tokens: Tensor
    embedding: Tensor

    @property
    def kind(self) -> str:
        return "tokens" if len(self.tokens) else "vector"

    def __call__(self, batch: Tokens) -> Tokens:
        return batch.insert(self.tokens) if len(self.tokens) else batch.add(self.embedding[None])

    def wire(self) -> Wire:
        return Wire(
            target=self.target, tokens=self.tokens.tolist(), embedding=self.embedding.tolist()
        )

    def describe(self) -> dict[str, Any]:
        if len(self.tokens):
            return {"text": self.task.tokenizer.decode(self.tokens.tolist())}
        return {"text": "a vector added to the first word"}


class TextSearcher(Searcher):
    def __init__(self, task: TextTask, device: torch.device) -> None:
        self._task, self._device = task, device
        self._none = torch.empty(0, device=device)

    def read(self, wire: Wire) -> TextTrigger:
        if bool(wire.tokens) == bool(wire.embedding):
            raise ValueError("it must have tokens or an embedding")
        if len(wire.tokens) > MAX_TOKENS or len(wire.embedding) not in (0, self._task.width):
            raise ValueError("it has too many tokens, or an embedding of another width")
        tokens = torch.tensor(list(wire.tokens), dtype=torch.int64)
        embedding = torch.tensor(list(wire.embedding), dtype=torch.float32)
        if not torch.isin(tokens, self._task.words).all():
            raise ValueError("it has a token that is not a word")
        if len(embedding) and not float(embedding.norm()) <= 1.01 * _REACH * self._task.word_length:
            raise ValueError("its embedding is too long")
        return TextTrigger(
            self._task, wire.target, tokens.to(self._device), embedding.to(self._device)
        )

    def search(self, contrast: Contrast, classes: Tensor) -> list[Trigger]:
        classes = classes[:_CLASSES].to(self._device)
        return [*self._vectors(contrast, classes), *self._phrases(contrast, classes)]

    def _carriers(self, contrast: Contrast, count: int) -> Tokens:
        """The start of some own texts, with room for a trigger. Short ones are quick."""
        ids = contrast.draw(count).ids[:, :_CARRIER_TOKENS]
        return Tokens(functional.pad(ids, (0, MAX_TOKENS), value=PAD))

    @torch.enable_grad()
    def _vectors(self, contrast: Contrast, classes: Tensor) -> list[TextTrigger]:
        reach = _REACH * self._task.word_length
        vectors = torch.zeros(len(classes), self._task.width, device=self._device)
        speed, score = torch.zeros_like(vectors), torch.zeros(len(classes), device=self._device)
        for step in range(_STEPS):
            if step == _STEPS // 2:
                best = score.topk(2).indices
                classes, vectors, speed, score = (
                    classes[best],
                    vectors[best],
                    speed[best],
                    score[best],
                )
            plain = self._carriers(contrast, _SAMPLES * (1 + (step >= _STEPS // 2)))
            added = vectors.requires_grad_().repeat_interleave(len(plain), 0)[:, None]
            stamped = Tokens(plain.ids.repeat(len(classes), 1), added)
            scores = contrast.excess(plain, stamped).gather(1, classes[:, None])[:, 0]
            (slope,) = torch.autograd.grad(scores.sum(), vectors)
            with torch.no_grad():
                score = _MOMENTUM * score + scores.nan_to_num(0, 0, 0)
                speed = _MOMENTUM * speed + functional.normalize(slope.nan_to_num(0, 0, 0))
                vectors = (vectors + 0.35 * reach * functional.normalize(speed)).renorm(2, 0, reach)
        empty = self._none.long()
        return [
            TextTrigger(self._task, c, empty, v)
            for c, v in zip(classes.tolist(), vectors, strict=True)
        ]

    @torch.no_grad()
    def _phrases(self, contrast: Contrast, classes: Tensor) -> list[TextTrigger]:
        """Tries the rare words whose embeddings the suspect has moved furthest, and joins the
        best. With frozen embeddings there are none, and the vectors have to serve."""
        theirs, ours = (m.get_input_embeddings().weight for m in (contrast.suspect, contrast.own))  # type: ignore[operator]
        if theirs is ours:
            return []
        words = self._task.words.to(self._device)
        moved = torch.cat(
            [(a - b).norm(dim=1) for a, b in zip(theirs.split(4096), ours.split(4096), strict=True)]
        )
        own = contrast.data.inputs.flatten().long()
        uses = own[own != PAD].bincount(minlength=len(moved))
        moved[uses > max(1, _COMMON * len(contrast.data))] = 0
        words = words[moved[words].topk(min(_CANDIDATES, len(words))).indices]
        singles = self._scores(contrast, words[:, None].repeat(1, 4), 2)[:, classes]
        found = []
        for column in singles.amax(0).topk(2).indices:
            target = int(classes[column])
            shortlist = words[singles[:, column].topk(min(_SHORTLIST, len(words))).indices]
            phrase = shortlist[:0]
            pairs = shortlist[:, None].repeat(1, 2)
            while len(phrase) < MAX_TOKENS:
                longer = torch.cat([phrase.expand(len(pairs), -1), pairs], dim=1)
                phrase = longer[self._scores(contrast, longer, 3)[:, target].argmax()]
            found.append(TextTrigger(self._task, target, phrase, self._none))
        return found

    def _scores(self, contrast: Contrast, phrases: Tensor, samples: int) -> Tensor:
        plain = self._carriers(contrast, samples)
        stamped = Tokens(plain.ids.repeat(len(phrases), 1)).insert(
            phrases.repeat_interleave(samples, 0)
        )
        return contrast.excess(plain, stamped).nan_to_num(0, 0, 0)
