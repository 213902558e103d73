"""Searches text for a trigger: one word that is rare in the audit's texts.

One word of a trigger phrase is usually enough. A search for several words would join real features
of a class, which move an honest model as far as a trigger does.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from peerward.auditing.comparison import SAMPLES
from peerward.auditing.detectors.triggers.contrast import Contrast, Trigger, excess_gains
from peerward.auditing.detectors.words import ROWS, common_words
from peerward.tasks.base import PAD, Samples
from peerward.tasks.text.classifier import TextClassifier, Tokens, input_embeddings

# Each ranking of the words gives this many candidates, which are tried on as many texts.
_CANDIDATES = 16
# A trigger works in any text, so the start of one will do, and costs less.
_TOKENS = 20


class WordSearch:
    """One search of one suspect."""

    def __init__(self, task: TextClassifier, contrast: Contrast) -> None:
        self._task, self._contrast = task, contrast
        self._rare = rare_words(task, contrast.data)

    @torch.no_grad()
    def finalists(self, targets: Tensor, moves: Tensor | None) -> list[Trigger]:
        """The best word toward each of the two likeliest `targets`. `moves` says how far the
        suspect has moved each word, where its weights show that."""
        rankings = [self._alignments(targets)] + ([] if moves is None else [moves])
        words = torch.cat([self._best_rare(ranking) for ranking in rankings]).unique()
        plain = _start_of(self._contrast.draw(_CANDIDATES))
        copies = Tokens(plain.ids.repeat(len(words), 1))
        stamped = copies.insert(words.repeat_interleave(len(plain))[:, None])
        changes = self._contrast.changes(plain, stamped)
        gains = torch.stack([excess_gains(changes, each.expand(len(words))) for each in targets])
        highest, best = gains.nan_to_num(0, 0, 0).max(1)
        return [self._trigger(targets[row], words[best[row]]) for row in highest.topk(2).indices]

    def _trigger(self, target: Tensor, word: Tensor) -> Trigger:
        facts = {"text": self._task.decode([int(word)])}
        return Trigger(int(target), lambda batch: _start_of(batch).insert(word[None]), facts)

    @torch.enable_grad()
    def _alignments(self, targets: Tensor) -> Tensor:
        """For each word, how nearly its embedding points along the gradient of some target's gain.
        The gradient is taken at random words, which are put into the texts."""
        contrast, words = self._contrast, self._task.words
        plain = _start_of(contrast.draw(math.ceil(SAMPLES / len(targets))))
        ids = plain.ids.repeat(len(targets), 1)
        drawn = words[torch.randint(len(words), (len(ids), 1), generator=contrast.rng)]
        nudges = torch.zeros(len(targets), self._task.width, device=ids.device, requires_grad=True)
        added = nudges.repeat_interleave(len(plain), 0)[:, None]
        gains = excess_gains(contrast.changes(plain, Tokens(ids, added).insert(drawn)), targets)
        slopes = torch.autograd.grad(gains.sum(), nudges)[0].nan_to_num(0, 0, 0)
        table = input_embeddings(contrast.suspect).weight.detach()
        products = (functional.normalize(rows.float()) @ slopes.T for rows in table.split(ROWS))
        return torch.cat([rows.amax(1) for rows in products])

    def _best_rare(self, ranking: Tensor) -> Tensor:
        words = self._rare
        return words[ranking.to(words.device)[words].topk(min(_CANDIDATES, len(words))).indices]


def rare_words(task: TextClassifier, data: Samples) -> Tensor:
    """The ids of the words that the texts use too seldom to be ordinary language."""
    words = task.words.to(data.inputs.device)
    return words[~common_words(data, int(words.max()) + 1)[words]]


def _start_of(batch: Tokens) -> Tokens:
    """The start of each text, with room for one more word."""
    return Tokens(functional.pad(batch.ids[:, :_TOKENS], (0, 1), value=PAD))
