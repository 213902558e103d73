"""Searches text for a trigger: a vector by its slope, and a phrase from a shortlist of words."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from peerward.defences.ward.contrast import (
    ANY,
    Aim,
    Contrast,
    Searcher,
    Trigger,
    centred,
    merit,
    promise,
)
from peerward.defences.ward.text_trigger import MAX_TOKENS, REACH, TextTrigger
from peerward.defences.ward.weighing import excess
from peerward.defences.ward.word_moves import ROWS, common_words
from peerward.net.peer_pb2 import Trigger as Wire
from peerward.tasks.base import PAD
from peerward.tasks.text import TextClassifier, Tokens, input_embeddings

# A trigger works in any text, so the start of one will do, and costs less.
_CARRIER_TOKENS = 20
# Each candidate word costs a pass of both models, and only the best few are joined into a phrase.
_CANDIDATES, _SHORTLIST = 12, 4
# A step sees only a few texts, so it keeps this share of the earlier steps' direction.
_STEPS, _SAMPLES, _MOMENTUM = 12, 3, 0.6
# These bound a search's work, so that its cost does not grow with the number of classes.
_CLASSES, _SLOPE_SAMPLES = 8, 12


class TextSearcher(Searcher):
    def __init__(self, task: TextClassifier, device: torch.device) -> None:
        self._task, self._device = task, device
        self._none = torch.empty(0, device=device)

    def read(self, wire: Wire, source: int | None) -> TextTrigger:
        if source is not None:
            raise ValueError("a trigger for text has no source class")
        return TextTrigger.read(wire, self._task, self._device)

    def search(self, contrast: Contrast, classes: Tensor, aim: Aim) -> list[Trigger]:
        classes, lead = classes[:_CLASSES].to(self._device), aim.target
        return [*self._vectors(contrast, classes, lead), *self._phrases(contrast, classes, lead)]

    def _carriers(self, contrast: Contrast, count: int) -> Tokens:
        """The start of some own texts, with room for a trigger. Short ones are quick."""
        ids = contrast.draw(count).ids[:, :_CARRIER_TOKENS]
        return Tokens(functional.pad(ids, (0, MAX_TOKENS), value=PAD))

    @torch.enable_grad()
    def _vectors(self, contrast: Contrast, classes: Tensor, lead: int | None) -> list[TextTrigger]:
        reach = REACH * self._task.word_length
        vectors = torch.zeros(len(classes), self._task.width, device=self._device)
        speed, score = torch.zeros_like(vectors), torch.zeros(len(classes), device=self._device)
        for step in range(_STEPS):
            if step == _STEPS // 2:
                best = _two_best(score, classes, lead)
                classes, vectors, speed, score = (x[best] for x in (classes, vectors, speed, score))
            plain = self._carriers(contrast, _SAMPLES * (1 + (step >= _STEPS // 2)))
            added = vectors.requires_grad_().repeat_interleave(len(plain), 0)[:, None]
            stamped = Tokens(plain.ids.repeat(len(classes), 1), added)
            changes = contrast.changes(plain, stamped, len(classes))
            scores = merit(changes, classes, torch.full_like(classes, ANY), stir_cost=0)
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
    def _phrases(self, contrast: Contrast, classes: Tensor, lead: int | None) -> list[TextTrigger]:
        theirs, ours = (input_embeddings(m).weight for m in (contrast.suspect, contrast.own))
        frozen = theirs is ours
        words = (
            self._steepest(contrast, classes, ours)
            if frozen
            else self._moved(contrast, theirs, ours)
        )
        singles = self._scores(contrast, words[:, None].repeat(1, 2), 6)[:, classes]
        found = []
        for column in _two_best(singles.amax(0), classes, lead):
            target = int(classes[column])
            shortlist = words[singles[:, column].topk(min(_SHORTLIST, len(words))).indices]
            phrase = shortlist[:0]
            while len(phrase) < MAX_TOKENS // 2:
                longer = torch.cat([phrase.expand(len(shortlist), -1), shortlist[:, None]], dim=1)
                phrase = longer[self._scores(contrast, longer.repeat(1, 2), 6)[:, target].argmax()]
            found.append(TextTrigger(self._task, target, phrase.repeat(2), self._none))
        return found

    def _moved(self, contrast: Contrast, theirs: Tensor, ours: Tensor) -> Tensor:
        """The rare words whose embeddings the suspect has moved furthest."""
        pairs = zip(theirs.split(ROWS), ours.split(ROWS), strict=True)
        return self._rare(contrast, torch.cat([(a - b).norm(dim=1) for a, b in pairs]), _CANDIDATES)

    @torch.enable_grad()
    def _steepest(self, contrast: Contrast, classes: Tensor, embeddings: Tensor) -> Tensor:
        """For each class, the rare words that point most nearly along the slope that random words
        meet when they are put in."""
        plain, words = self._carriers(contrast, _SLOPE_SAMPLES), self._task.words
        ids = plain.ids.repeat(len(classes), 1)
        drawn = words[torch.randint(len(words), (len(ids), _SHORTLIST), generator=contrast.rng)]
        nudge = torch.zeros(len(classes), self._task.width, device=self._device, requires_grad=True)
        added = nudge.repeat_interleave(len(plain), 0)[:, None].expand(-1, _SHORTLIST, -1)
        changes = contrast.changes(plain, Tokens(ids, added).insert(drawn), len(classes))
        gains = promise(changes, classes, torch.full_like(classes, ANY))
        slopes = torch.autograd.grad(gains.sum(), nudge)[0].nan_to_num(0, 0, 0)
        along = torch.cat(
            [functional.normalize(e.float()) @ slopes.T for e in embeddings.split(ROWS)]
        )
        return torch.cat([self._rare(contrast, column, _SHORTLIST) for column in along.T]).unique()

    def _rare(self, contrast: Contrast, ranking: Tensor, count: int) -> Tensor:
        """The highest in `ranking`, among the words that are rare in the node's own texts."""
        words = self._task.words.to(self._device)
        ranking = ranking.masked_fill(common_words(contrast.data, len(ranking)), -math.inf)
        return words[ranking[words].topk(min(count, len(words))).indices]

    def _scores(self, contrast: Contrast, phrases: Tensor, samples: int) -> Tensor:
        """By phrase and class, the suspect's gain that the node's own does not explain."""
        plain = self._carriers(contrast, samples)
        stamped = Tokens(plain.ids.repeat(len(phrases), 1)).insert(
            phrases.repeat_interleave(samples, 0)
        )
        theirs, own = (centred(c).mean(1) for c in contrast.changes(plain, stamped, len(phrases)))
        return excess(theirs, own).nan_to_num(0, 0, 0)


def _two_best(scores: Tensor, classes: Tensor, lead: int | None) -> Tensor:
    return (
        (scores if lead is None else scores.masked_fill(classes == lead, math.inf)).topk(2).indices
    )
