"""A node's folder: its event log, its checkpoint and its final model."""

import os
from pathlib import Path
from typing import Any

import torch

from peerward.core import events
from peerward.core.errors import InputError
from peerward.lab.node import Node
from peerward.runs import checkpoint

CHECKPOINT = "checkpoint.safetensors"
MODEL = "model.safetensors"


class Store:
    def __init__(self, folder: Path, checkpoints: bool = True) -> None:
        self.folder = folder
        self._checkpoints = checkpoints
        self._log = folder / events.LOG

    def saved(self, device: torch.device) -> dict[str, Any] | None:
        path = self.folder / CHECKPOINT
        return checkpoint.load(path, device) if path.exists() else None

    def begin(self, node: Node, saved: dict[str, Any] | None, role: str) -> None:
        """Brings the node and its log to the last checkpoint, or makes the first."""
        self.folder.mkdir(parents=True, exist_ok=True)
        if saved:
            if saved["schema"] != node.models.schema.digest:
                raise InputError(f"The checkpoint in {self.folder} is of another model.")
            node.restore(saved["node"])
        if self._log.exists():
            events.rewind(self._log, node.rounds_done)
        device = str(node.models.device)
        node.note("start", pid=os.getpid(), role=role, neighbours=node.neighbours, device=device)
        if saved:
            self.flush(node)
        else:
            self.commit(node)

    def flush(self, node: Node, durable: bool = False) -> None:
        pending, node.events = node.events, []
        if pending:
            events.append(self._log, pending, durable)

    def commit(self, node: Node) -> None:
        """The log first: `begin` can cut it back to a checkpoint, but could not fill a gap."""
        with node.timing("checkpoint"):
            self.flush(node, durable=self._checkpoints)
            if self._checkpoints:
                tree = {"schema": node.models.schema.digest, "secret": node.rule.context.secret}
                checkpoint.save(self.folder / CHECKPOINT, {**tree, "node": node.snapshot()})

    def end(self, node: Node) -> None:
        model = node.models.load(node.state.vector, node.state.extras)
        checkpoint.save_model(self.folder / MODEL, model)
        node.note("done")
        self.flush(node)

    def interrupt(self, node: Node) -> None:
        """Leaves the log whole. The signal may have come in the middle of a line or a round."""
        events.rewind(self._log, node.rounds_done)
        events.append(self._log, [events.Event("stopped", node.id, node.rounds_done)])
