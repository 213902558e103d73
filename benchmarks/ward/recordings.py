"""Recordings: each node's state at the start of every round, and the state that it sent.

A clean row is recorded under `mean`. An attacked row is recorded under `oracle`, so the honest
nodes stay clean while the attackers go on sending.
"""

from collections.abc import Iterator
from pathlib import Path

from safetensors.torch import load_file, save_file
from torch import Tensor

from peerward.peer.node import Node

# This file is written last, so a recording that was broken off does not have it.
FINISHED = "finished"


def save_round(folder: Path, number: int, node: Node, start: Tensor) -> None:
    vectors = {"start": start}
    if node.memory.sent and node.memory.sent.state:
        # safetensors refuses shared memory, and a node that has not trained sends its start.
        vectors["sent"] = node.memory.sent.state.vector.clone()
    (folder / str(number)).mkdir(parents=True, exist_ok=True)
    save_file(vectors, folder / str(number) / f"{node.id}.safetensors")


def is_recorded(folder: Path) -> bool:
    return (folder / FINISHED).exists()


def recorded_rounds(folder: Path) -> Iterator[tuple[int, dict[int, dict[str, Tensor]]]]:
    """Each round's number, with every node's `start` and, unless it was silent, its `sent`."""
    numbers = sorted(int(entry.name) for entry in folder.iterdir() if entry.is_dir())
    for number in numbers:
        files = (folder / str(number)).glob("*.safetensors")
        yield number, {int(file.stem): load_file(file) for file in files}
