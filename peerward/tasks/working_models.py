"""The models that states are loaded into. Nodes keep vectors, so one process needs one models."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property

import torch
from torch import Tensor, nn

from peerward.core.state import Schema, State
from peerward.tasks.base import Batch, Samples, Task


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seeds the global generators, which dropout and initialisers use, then restores them."""
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index or 0].manual_seed(seed)
        yield


class WorkingModels:
    def __init__(self, task: Task, device: torch.device, seed: int) -> None:
        self.task = task
        self.device = device
        self.model = self._build(seed).to(device)
        self.schema = Schema(self.model)

    def _build(self, seed: int) -> nn.Module:
        with seeded(seed, torch.device("cpu")):
            return self.task.build_model()

    def fresh_state(self, seed: int) -> State:
        """The state of a model drawn from another seed. Frozen weights stay the models's."""
        return self.schema.read(self._build(seed).to(self.device))

    def load(self, vector: Tensor, extras: Tensor | None = None) -> nn.Module:
        """The working model with this state, in evaluation mode."""
        self.schema.load(self.model, vector, extras)
        return self.model.eval()

    def load_scratch(self, vector: Tensor) -> nn.Module:
        """A second model, for comparing two states. It shares the frozen weights."""
        self.schema.load(self._scratch, vector)
        return self._scratch.eval()

    @cached_property
    def _scratch(self) -> nn.Module:
        frozen = {id(p): p for p in self.model.parameters() if not p.requires_grad}
        return copy.deepcopy(self.model, memo=frozen)

    @torch.no_grad()
    def logits(
        self, model: nn.Module, samples: Samples, stamp: Callable[[Batch], Batch] | None = None
    ) -> Tensor:
        """Logits for any number of samples, a batch at a time."""
        outputs = []
        for inputs in samples.inputs.split(self.task.eval_batch):
            batch = self.task.prepare(inputs)
            outputs.append(self.task.logits(model, stamp(batch) if stamp else batch).float())
        return torch.cat(outputs)
