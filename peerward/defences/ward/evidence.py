"""Triggers as bounded messages."""

import torch
from google.protobuf.message import DecodeError

from peerward.defences.ward.contrast import Searcher, Trigger
from peerward.defences.ward.image_search import ImageSearcher
from peerward.defences.ward.text_search import TextSearcher
from peerward.net.peer_pb2 import Trigger as Wire
from peerward.tasks.base import Task
from peerward.tasks.images import ImageTask
from peerward.tasks.text import TextTask

# A byte a pixel and channel of a 768×768 picture, with its mask.
MAX_BYTES = 3 << 20


def searcher_for(task: Task, device: torch.device, size: float) -> Searcher:
    if isinstance(task, TextTask):
        return TextSearcher(task, device)
    assert isinstance(task, ImageTask)
    return ImageSearcher(task, device, size)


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
