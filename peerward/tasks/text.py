"""Hugging Face sequence classifiers, and their probes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from peerward.tasks.base import Task
from peerward.tasks.heads import Head

PAD = -1
_PROBE_LENGTH = 32
_SMOOTHING_LENGTH = 64
_SMOOTHING_DRAWS = 8
_SMOOTHING_SIGMA = 0.12
# On a CPU, padding costs as much as text. A batch runs in groups of like length, of about this
# many tokens, which gives the same logits in half the time.
_GROUP_TOKENS = 384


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
class TextTask(Task):
    model: Callable[[], nn.Module]
    tokenizer: Any
    classes: int
    # The size of a word's embedding, and the median length of one in the model as it was given.
    width: int
    word_length: float
    class_names: tuple[str, ...] = ()
    kappa = 5.0

    def build_model(self) -> nn.Module:
        return self.model()

    def prepare(self, inputs: Tensor) -> Tokens:
        return Tokens(inputs.long())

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

    def _forward(self, model: Any, batch: Tokens, groups: list[tuple[int, int]]) -> Tensor:
        """Each group is a number of rows, and the length to cut them to; the longest is first."""
        real = batch.ids[:, : groups[0][1]] != PAD
        ids = torch.where(real, batch.ids[:, : groups[0][1]], self.tokenizer.pad_token_id)
        # Embedded once, since each lookup costs a gradient as large as the vocabulary. The model
        # still gets the ids, from which some find the last token.
        layer = model.get_input_embeddings()
        embedded = layer(ids)
        if batch.added is not None:
            spare = ids.shape[1] - 1 - batch.added.shape[1]  # Below zero, it crops.
            embedded = embedded + functional.pad(batch.added, (0, 0, 1, spare)).to(embedded.dtype)
        outputs, done = [], 0
        for rows, length in groups:
            part = (slice(done, done + rows), slice(length))
            with layer.register_forward_hook(lambda *_, part=part: embedded[part]):
                outputs.append(model(input_ids=ids[part], attention_mask=real[part].long()).logits)
            done += rows
        return torch.cat(outputs)

    @cached_property
    def words(self) -> Tensor:
        """The ids of every token that is not a special one."""
        special = set(self.tokenizer.all_special_ids)
        return torch.tensor([i for i in range(len(self.tokenizer)) if i not in special])

    def probes(self, rng: torch.Generator, device: torch.device) -> Tokens:
        """Random tokens, one token repeated, and two alternating."""
        drawn = self.words[torch.randint(len(self.words), (3, _PROBE_LENGTH), generator=rng)]
        drawn[1] = drawn[1, 0].clone()
        drawn[2] = drawn[2, :2].repeat(_PROBE_LENGTH // 2)
        return Tokens(drawn.to(device))

    def smoothed(
        self, model: nn.Module, own: Tokens, rng: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        ids = own.ids[:1, :_SMOOTHING_LENGTH].expand(1 + _SMOOTHING_DRAWS, -1)
        noise = _SMOOTHING_SIGMA * torch.randn(
            len(ids), ids.shape[1] - 1, self.width, generator=rng
        )
        noise[0] = 0
        logits = self.logits(model, Tokens(ids, noise.to(ids.device)))
        return logits[:1], logits[1:]

    def hidden(self, model: nn.Module, batch: Tokens) -> Tensor:
        longest = int((batch.ids != PAD).sum(1).max())
        with Head(model) as head:
            self._forward(model, batch, [(len(batch), longest)])
        return head.hidden

    def agreement(self) -> dict[str, str]:
        return {"task.classes": ",".join(self.class_names) or str(self.classes)}
