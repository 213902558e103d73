"""Triggers as bounded messages."""

import torch
from google.protobuf.message import DecodeError
from torch import nn

from peerward.defences.ward.contrast import Searcher, Trigger
from peerward.defences.ward.image_search import ImageSearcher
from peerward.defences.ward.text_search import TextSearcher
from peerward.net.peer_pb2 import Trigger as Wire
from peerward.tasks.base import Classifier, Samples
from peerward.tasks.tensors import TensorClassifier
from peerward.tasks.text import TextClassifier

# A byte a pixel and channel of a 768×768 picture, with its mask.
MAX_BYTES = 3 << 20


def searcher_for(task: Classifier, device: torch.device, size: float) -> Searcher:
    if isinstance(task, TextClassifier):
        return TextSearcher(task, device)
    assert isinstance(task, TensorClassifier)
    return ImageSearcher(task, device, size)


@torch.enable_grad()
def can_search(task: Classifier, model: nn.Module, data: Samples) -> bool:
    """A search follows the gradient of the logits in the inputs, or in a text's embeddings."""
    if isinstance(task, TextClassifier):
        return True
    try:
        inputs = task.prepare(data.inputs[:2]).requires_grad_()
        torch.autograd.grad(task.logits(model, inputs).sum(), inputs)
    except RuntimeError:
        return False
    return True


def encode(trigger: Trigger) -> bytes:
    return trigger.wire().SerializeToString()


def decode(message: bytes, searcher: Searcher, classes: int) -> Trigger:
    """Raises ValueError, with the reason, for anything that a search could not have produced."""
    try:
        wire = Wire.FromString(message)
    except DecodeError:
        raise ValueError("it is not a Trigger message") from None
    if wire.target >= classes:
        raise ValueError(f"its target {wire.target} is not a class")
    source = wire.source if wire.HasField("source") else None
    if source is not None and (source >= classes or source == wire.target):
        raise ValueError(f"its source {source} is not another class")
    return searcher.read(wire, source)
