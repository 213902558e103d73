"""A trigger for text: a few inserted tokens, or a vector added to one embedding."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from peerward.defences.ward.contrast import Trigger
from peerward.net.peer_pb2 import Trigger as Wire
from peerward.tasks.text import TextClassifier, Tokens

# A trigger must leave most of a text as it is, or a liar could pass off a real text as one.
MAX_TOKENS = 8
# An added vector may be this many times as long as a typical word's embedding.
REACH = 2.0


@dataclass(frozen=True, eq=False)
class TextTrigger(Trigger):
    """One of `tokens` and `embedding` is empty."""

    task: TextClassifier
    target: int
    tokens: Tensor
    embedding: Tensor
    source = None

    @classmethod
    def read(cls, wire: Wire, task: TextClassifier, device: torch.device) -> "TextTrigger":
        if bool(wire.tokens) == bool(wire.embedding):
            raise ValueError("it must have tokens or an embedding")
        if len(wire.tokens) > MAX_TOKENS or len(wire.embedding) not in (0, task.width):
            raise ValueError("it has too many tokens, or an embedding of another width")
        tokens = torch.tensor(list(wire.tokens), dtype=torch.int64)
        embedding = torch.tensor(list(wire.embedding), dtype=torch.float32)
        if not torch.isin(tokens, task.words).all():
            raise ValueError("it has a token that is not a word")
        if len(embedding) and not float(embedding.norm()) <= 1.01 * REACH * task.word_length:
            raise ValueError("its embedding is too long")
        return cls(task, wire.target, tokens.to(device), embedding.to(device))

    @property
    def kind(self) -> str:
        return "tokens" if len(self.tokens) else "vector"

    @property
    def compact(self) -> bool:
        return bool(len(self.tokens))

    def __call__(self, batch: Tokens) -> Tokens:
        return batch.insert(self.tokens) if len(self.tokens) else batch.add(self.embedding[None])

    def wire(self) -> Wire:
        return Wire(
            target=self.target, tokens=self.tokens.tolist(), embedding=self.embedding.tolist()
        )

    def describe(self) -> dict[str, Any]:
        if len(self.tokens):
            return {"text": self.task.decode(self.tokens.tolist())}
        return {"text": "a vector added to the first word"}
