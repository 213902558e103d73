"""How the ranks of one site hold its model, and come to hold what rank 0's peer has made of it."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from typing import Literal

import torch

from peerward.core.machine import CPU
from peerward.core.state import Schema, State
from peerward.joining.live_model import LiveModel
from peerward.joining.ranks import Job
from peerward.joining.script_peer import ScriptPeer
from peerward.runs.kept import Kept

# The peer has loaded a checkpoint, mixed, or gone back after training that ended in NaN.
Change = Literal["loaded", "mixed", "undone"]


class JobModel(ABC):
    """Every rank makes the same calls. Only rank 0 has a `peer`."""

    has_local_tensors: bool

    @abstractmethod
    def watching(self) -> AbstractContextManager[object]:
        """The block in which the script trains."""

    @abstractmethod
    def gather(self) -> None:
        """Gives rank 0's peer the model and the kept objects, as training has left them."""

    @abstractmethod
    def share(self, peer: ScriptPeer | None, change: Change) -> None: ...

    @abstractmethod
    def share_kept(self) -> None: ...


class Replicas(JobModel):
    """Each rank has the whole model, as under DistributedDataParallel."""

    def __init__(self, job: Job, model: LiveModel, schema: Schema, kept: Kept) -> None:
        self._job, self._model, self._schema, self._kept = job, model, schema, kept
        self.has_local_tensors = bool(schema.personal)

    def watching(self) -> AbstractContextManager[object]:
        """At rank 0 the peer does it."""
        return self._model.watch_optimisers() if self._job.rank else nullcontext()

    def gather(self) -> None:
        """The peer works on rank 0's own."""

    def share(self, peer: ScriptPeer | None, change: Change) -> None:
        job, model = self._job, self._model
        if peer:
            job.share(peer.node.state.vector)
            job.share(peer.node.state.extras)
            return
        vector = job.share(self._schema.blank(CPU))
        extras = job.share(torch.empty(self._schema.extra_bytes, dtype=torch.uint8))
        loads = {"loaded": model.reset_to, "mixed": model.move_to, "undone": model.undo_training}
        loads[change](State(vector, extras))

    def share_kept(self) -> None:
        job = self._job
        saved = job.share_value(None if job.rank else self._kept.state())
        job.together(lambda: self._kept.restore(saved) if job.rank else None)
