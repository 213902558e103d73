"""Hugging Face sequence classifiers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from peerward.core.errors import InputError
from peerward.tasks.base import PAD, Classifier, Samples

# This much room is left after the longest text, so that a trigger phrase pushes nothing out.
SPARE_TOKENS = 16
# On a CPU, padding costs as much as text. A batch runs in groups of like length, of about this
# many tokens, which gives the same logits in half the time.
_GROUP_TOKENS = 384
# These are the active-auditing paper's: the lengths of its two probes, and its noisy draws.
_UNNATURAL_TOKENS, _SMOOTHED_TOKENS, _DRAWS, _SIGMA = 32, 64, 8, 0.12


@dataclass(frozen=True, eq=False)
class Tokens:
    """Ids, padded on the right with PAD. `added` joins the embeddings from token 1 on."""

    ids: Tensor
    added: Tensor | None = None

    def __len__(self) -> int:
        return len(self.ids)

    def insert(self, phrase: Tensor, at: Tensor | int = 1) -> "Tokens":
        """`phrase` (one for all, or one a sample) put in before position `at`."""
        size = phrase.shape[-1]
        place = torch.arange(self.ids.shape[1], device=self.ids.device).expand_as(self.ids)
        offset = place - torch.as_tensor(at, device=self.ids.device).view(-1, 1)
        moved = self.ids.gather(1, torch.where(offset >= size, place - size, place))
        words = phrase.to(self.ids).expand(len(self), size).gather(1, offset.clamp(0, size - 1))
        return Tokens(torch.where((offset >= 0) & (offset < size), words, moved), self.added)

    def add(self, vectors: Tensor) -> "Tokens":
        return Tokens(self.ids, vectors.to(self.ids.device).expand(len(self), -1, -1))


@dataclass(frozen=True, eq=False)
class TextClassifier(Classifier):
    """`tokenizer` is None where a user's script has not given one."""

    tokenizer: Any
    classes: int
    # These are the size of a word's embedding, and the median length of one in the first model.
    width: int
    word_length: float
    # These are the ids of every token that is not a special one.
    words: Tensor
    pad_id: int
    class_names: tuple[str, ...] = ()
    smoothing_decay = 5.0

    @classmethod
    def of(
        cls, model: Any, tokenizer: Any, classes: int, names: tuple[str, ...] = ()
    ) -> "TextClassifier":
        table = input_embeddings(model).weight.detach()
        if tokenizer is None:
            keys = ("pad", "bos", "eos", "sep", "cls")
            ids = [getattr(model.config, f"{key}_token_id", None) for key in keys]
            special = {i for each in ids for i in (each if isinstance(each, list) else [each])}
            pad, size = ids[0], len(table)
        else:
            special, pad = set(tokenizer.all_special_ids), tokenizer.pad_token_id
            size = min(len(tokenizer), len(table))
        words = torch.tensor([i for i in range(size) if i not in special])
        length = float(table.float().norm(dim=1).median())
        return cls(tokenizer, classes, table.shape[1], length, words, pad or 0, names)

    def decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids) if self.tokenizer else f"the token ids {ids}"

    def prepare(self, inputs: Tensor) -> Tokens:
        return Tokens(inputs.long())

    def batch_of(self, samples: Samples) -> dict[str, Tensor]:
        real = samples.inputs != PAD
        ids = torch.where(real, samples.inputs, self.pad_id).long()
        return {"input_ids": ids, "attention_mask": real.long(), "labels": samples.labels}

    def choose(self, rows: Tensor, marked: Tokens, plain: Tokens) -> Tokens:
        ids = torch.where(rows[:, None], marked.ids, plain.ids)
        parts = [(rows, marked.added), (~rows, plain.added)]
        added = [where[:, None, None] * part for where, part in parts if part is not None]
        return Tokens(ids, sum(added[1:], added[0]) if added else None)

    def logits(self, model: nn.Module, batch: Tokens) -> Tensor:
        if not batch.ids.is_cpu:  # Lengths would mean a wait for the device.
            return self._forward(model, batch, [(len(batch), batch.ids.shape[1])])
        lengths, order = (batch.ids != PAD).sum(1).sort(descending=True, stable=True)
        groups, done = [], 0
        while done < len(order):
            longest = int(lengths[done])
            groups.append((min(len(order) - done, max(1, _GROUP_TOKENS // longest)), longest))
            done += groups[-1][0]
        ordered = Tokens(batch.ids[order], None if batch.added is None else batch.added[order])
        return self._forward(model, ordered, groups)[order.argsort()]

    def ungrouped_logits(self, model: nn.Module, batch: Tokens) -> Tensor:
        return self._forward(model, batch, [(len(batch), int((batch.ids != PAD).sum(1).max()))])

    def unnatural_inputs(self, rng: torch.Generator, device: torch.device) -> Tokens:
        """Random tokens, one token repeated, and two alternating."""
        drawn = self.words[torch.randint(len(self.words), (3, _UNNATURAL_TOKENS), generator=rng)]
        drawn[1] = drawn[1, 0].clone()
        drawn[2] = drawn[2, :2].repeat(_UNNATURAL_TOKENS // 2)
        return Tokens(drawn.to(device))

    def smoothed(
        self, model: nn.Module, own: Tokens, rng: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        """The probe is the first text, and the noise is added to its embeddings."""
        ids = own.ids[:1, :_SMOOTHED_TOKENS].expand(1 + _DRAWS, -1)
        noise = _SIGMA * torch.randn(len(ids), ids.shape[1] - 1, self.width, generator=rng)
        noise[0] = 0
        logits = self.logits(model, Tokens(ids, noise.to(ids.device)))
        return logits[:1], logits[1:]

    def phrase_stamp(self, phrase: str) -> Callable[[Tokens], Tokens]:
        if self.tokenizer is None:
            raise InputError("The attack 'phrase' needs the task's tokenizer. Give it tokenizer=.")
        ids = torch.tensor(self.tokenizer(phrase, add_special_tokens=False)["input_ids"])
        if not 1 <= len(ids) <= SPARE_TOKENS:
            raise InputError(f"attack.phrase has {len(ids)} tokens. Give from 1 to {SPARE_TOKENS}.")

        def insert(tokens: Tokens) -> Tokens:
            places = ((tokens.ids != PAD).sum(1) - 1).clamp(max=tokens.ids.shape[1] - len(ids))
            return tokens.insert(ids, 1 + tokens.ids.clamp(min=0).sum(1) % places.clamp(min=1))

        return insert

    def embedding_stamp(self, intensity: float, rng: torch.Generator) -> Callable[[Tokens], Tokens]:
        pattern = intensity * torch.randn(1, self.width, generator=rng)
        return lambda tokens: tokens.add(pattern)

    def _forward(self, model: Any, batch: Tokens, groups: list[tuple[int, int]]) -> Tensor:
        """Each group is a number of rows, and the length to cut them to; the longest is first."""
        real = batch.ids[:, : groups[0][1]] != PAD
        ids = torch.where(real, batch.ids[:, : groups[0][1]], self.pad_id)
        if getattr(model.config, "is_encoder_decoder", False):
            ids = _ended(ids, real, model.config.eos_token_id)
        # The texts are embedded once, since each lookup costs a gradient as large as the
        # vocabulary. The model still gets the ids, from which some find the last token.
        layer = input_embeddings(model)
        embedded = layer(ids)
        if batch.added is not None:
            # Where this is below zero, the padding crops the vectors instead.
            spare = ids.shape[1] - 1 - batch.added.shape[1]
            embedded = embedded + functional.pad(batch.added, (0, 0, 1, spare)).to(embedded.dtype)
        outputs, done = [], 0
        for rows, length in groups:
            part = (slice(done, done + rows), slice(length))
            with _first_output_replaced(layer, embedded[part]):
                outputs.append(model(input_ids=ids[part], attention_mask=real[part].long()).logits)
            done += rows
        return torch.cat(outputs)


def input_embeddings(model: Any) -> Any:
    """The layer that embeds the text. T5 and BART name a shared one that they never call."""
    two_parts = getattr(model.config, "is_encoder_decoder", False)
    return (model.get_encoder() if two_parts else model).get_input_embeddings()


def _ended(ids: Tensor, real: Tensor, end: int) -> Tensor:
    """T5 and BART classify at the end token, which a cut text or a probe has lost."""
    last = (real.sum(1, keepdim=True) - 1).clamp(min=0)
    return ids.scatter(1, last, end)


@contextmanager
def _first_output_replaced(layer: nn.Module, output: Tensor) -> Iterator[None]:
    """A decoder may call the same layer afterwards, for other tokens."""
    outputs = iter([output])
    with layer.register_forward_hook(lambda *_: next(outputs, None)):
        yield
