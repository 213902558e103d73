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

# This many words are tried, each on as many texts.
_CANDIDATES = 16
# A trigger works in any text, so the start of one will do, and costs less.
_TOKENS = 20


@torch.no_grad()
def word_finalists(task: TextClassifier, contrast: Contrast, targets: Tensor) -> list[Trigger]:
    """The best word toward each of the two likeliest `targets`."""
    rare = rare_words(task, contrast.data)
    alignments = _alignments(task, contrast, targets)
    words = rare[alignments[rare].topk(min(_CANDIDATES, len(rare))).indices]
    plain = _start_of(contrast.draw(_CANDIDATES))
    copies = Tokens(plain.ids.repeat(len(words), 1))
    stamped = copies.insert(words.repeat_interleave(len(plain))[:, None])
    changes = contrast.changes(plain, stamped)
    gains = torch.stack([excess_gains(changes, each.expand(len(words))) for each in targets])
    highest, best = gains.nan_to_num(0, 0, 0).max(1)
    return [_trigger(task, targets[row], words[best[row]]) for row in highest.topk(2).indices]


def _trigger(task: TextClassifier, target: Tensor, word: Tensor) -> Trigger:
    facts = {"text": task.decode([int(word)])}
    return Trigger(int(target), lambda batch: _start_of(batch).insert(word[None]), facts)


@torch.enable_grad()
def _alignments(task: TextClassifier, contrast: Contrast, targets: Tensor) -> Tensor:
    """For each word, how nearly its embedding points along the gradient of some target's gain.
    The gradient is taken at random words, which are put into the texts."""
    words = task.words
    plain = _start_of(contrast.draw(math.ceil(SAMPLES / len(targets))))
    ids = plain.ids.repeat(len(targets), 1)
    drawn = words[torch.randint(len(words), (len(ids), 1), generator=contrast.rng)]
    nudges = torch.zeros(len(targets), task.width, device=ids.device, requires_grad=True)
    added = nudges.repeat_interleave(len(plain), 0)[:, None]
    gains = excess_gains(contrast.changes(plain, Tokens(ids, added).insert(drawn)), targets)
    slopes = torch.autograd.grad(gains.sum(), nudges)[0].nan_to_num(0, 0, 0)
    table = input_embeddings(contrast.suspect).weight.detach()
    products = (functional.normalize(rows.float()) @ slopes.T for rows in table.split(ROWS))
    return torch.cat([rows.amax(1) for rows in products])


def rare_words(task: TextClassifier, data: Samples) -> Tensor:
    """The ids of the words that the texts use too seldom to be ordinary language."""
    words = task.words.to(data.inputs.device)
    return words[~common_words(data, int(words.max()) + 1)[words]]


def _start_of(batch: Tokens) -> Tokens:
    """The start of each text, with room for one more word."""
    return Tokens(functional.pad(batch.ids[:, :_TOKENS], (0, 1), value=PAD))
