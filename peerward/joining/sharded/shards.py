"""The ranks' shards of a model, and the whole copy of it on which rank 0's peer works."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from peerward.core.errors import InputError, users_code
from peerward.core.state import sum_of_bits
from peerward.core.steps import watching_steps
from peerward.joining.gradients import Gradients
from peerward.joining.job_model import Change, JobModel
from peerward.joining.layout import Layout
from peerward.joining.ranks import Job
from peerward.joining.script_peer import ScriptPeer
from peerward.joining.sharded.kept_object import GatheredObject
from peerward.joining.sharded.parts import Parts, local
from peerward.joining.sharded.whole_model import unsharded_copy


class Shards(JobModel):
    """`whole` is the copy in host memory, which only rank 0 has. `kept` stands for the user's
    `objects` there."""

    # They are shared with the rest of the model.
    has_local_tensors = False

    def __init__(self, job: Job, model: nn.Module, objects: Mapping[str, Any]) -> None:
        self._job, self._model = job, model
        tensors = self._tensors()
        self._parts = job.together(self._checked_parts)
        self._layout = Layout(model)
        self._gradients = Gradients(model)
        objects = {**objects, "gradients": self._gradients}
        self.kept = {name: GatheredObject(item, job, self._parts) for name, item in objects.items()}
        self.device = local(next(model.parameters())).device
        self._frozen = {
            name: sum_of_bits(local(each))
            for name, each in tensors.items()
            if isinstance(each, nn.Parameter) and not each.requires_grad
        }
        self.whole = job.together(lambda: None if job.rank else self._copy())
        self._gather(list(tensors))

    def _checked_parts(self) -> Parts:
        if any(local(each).is_meta for each in self._model.parameters()):
            raise InputError("The model has no values yet. Load its weights before join.")
        return Parts(self._job, list(self._model.parameters()))

    def _copy(self) -> nn.Module:
        with users_code("The model cannot be copied", "Make copy.deepcopy work on its attributes."):
            return unsharded_copy(self._model)

    def _tensors(self) -> dict[str, Tensor]:
        """A tied tensor is there once. After an evaluation, FSDP may have left some unsharded."""
        for module in self._model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()
        first_names: dict[int, tuple[str, Tensor]] = {}
        for name, tensor in self._model.state_dict(keep_vars=True).items():
            first_names.setdefault(id(tensor), (name, tensor))
        return dict(first_names.values())

    def _pairs(self, names: list[str]) -> list[tuple[Tensor, Tensor | None]]:
        tensors, whole = self._tensors(), {} if self.whole is None else self.whole.state_dict()
        return [(tensors[name], whole.get(name)) for name in names]

    def watching(self) -> AbstractContextManager[object]:
        return watching_steps(self._gradients.note_step, after=True)

    def gather(self) -> None:
        """Frozen weights go only once the script has changed them, as it does a teacher's."""
        tensors = self._tensors()
        self._job.together(self._layout.require_unchanged)
        changed = [n for n, was in self._frozen.items() if sum_of_bits(local(tensors[n])) != was]
        for name in {name for names in self._job.gather(changed) for name in names}:
            del self._frozen[name]
        self._gather([name for name in tensors if name not in self._frozen])

    def _gather(self, names: list[str]) -> None:
        for pair in self._pairs(names):
            self._parts.gather(*pair)
        for item in self.kept.values():
            item.gather()

    def share(self, peer: ScriptPeer | None, change: Change) -> None:
        names = [name for name in self._tensors() if change == "loaded" or name not in self._frozen]
        for pair in self._pairs(names):
            self._parts.scatter(*pair)
        torch.clear_autocast_cache()

    def share_kept(self) -> None:
        for item in self.kept.values():
            item.share()
