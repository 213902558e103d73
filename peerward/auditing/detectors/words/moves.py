"""How far an update has moved each word of a text classifier's vocabulary."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from peerward.core.state import Entry
from peerward.tasks.base import PAD, Samples
from peerward.tasks.text import TextClassifier, input_embeddings
from peerward.tasks.working_models import WorkingModels

# The table is read this many rows at a time, as a copy of it may be most of a state.
ROWS = 4096
# The inputs of a model's first adapters are still close to the words' embeddings.
_ADAPTERS = 4
# A word in more than this share of the node's own texts is ordinary language.
_COMMON = 0.02


def common_words(data: Samples, vocabulary: int) -> Tensor:
    """For each token id, whether the node's own texts use it too often for a trigger."""
    ids = data.inputs.flatten().long()
    return ids[ids != PAD].bincount(minlength=vocabulary) > max(1, _COMMON * len(data))


def word_moves(models: WorkingModels, start: Tensor) -> Callable[[Tensor], Tensor] | None:
    """A function of a state that was trained from `start`. It is None for a model in which neither
    the embeddings nor LoRA's input factors train."""
    if not isinstance(models.classifier, TextClassifier):
        return None
    table, floats = input_embeddings(models.model).weight, models.schema.floats
    names = [n for n, p in models.model.named_parameters(remove_duplicate=False) if p is table]
    adapters = [e for e in floats if ".lora_A." in e.name and e.shape[1:] == table.shape[1:]]
    if trained := [entry for entry in floats if entry.name in names]:
        changes = partial(_in_the_table, trained[0], start)
    elif adapters:
        changes = partial(_through_adapters, adapters[:_ADAPTERS], table.detach(), start)
    else:
        return None

    def moves(state: Tensor) -> Tensor:
        """The whole has length 1, since sites' updates differ in size."""
        lengths = torch.cat([rows.norm(dim=1) for rows in changes(state)])
        return functional.normalize(lengths, dim=0).nan_to_num(0, 0, 0).cpu()

    return moves


def _in_the_table(table: Entry, start: Tensor, state: Tensor) -> Iterator[Tensor]:
    after, before = (each[table.span].view(table.shape).split(ROWS) for each in (state, start))
    return map(torch.sub, after, before)


def _through_adapters(
    adapters: list[Entry], table: Tensor, start: Tensor, state: Tensor
) -> Iterator[Tensor]:
    """With frozen embeddings, an adapter can pick out a word only by turning toward it. What all
    the words have in common picks out none."""
    change = torch.cat([(state[e.span] - start[e.span]).view(e.shape) for e in adapters])
    common = table.mean(0).to(change)
    return (functional.normalize(rows.to(change) - common) @ change.T for rows in table.split(ROWS))
