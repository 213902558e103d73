"""The models that states are loaded into, to be trained, audited or scored.

Nodes keep their states as vectors, so all the nodes of one process can share these.
"""

import copy
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from peerward.core.autocast import before_each_layer, ignore_autocast, outside_autocast
from peerward.core.state import MAX_VALUE, Schema
from peerward.tasks.base import Batch, Classifier, Objective, Samples
from peerward.tasks.batches import to_device
from peerward.tasks.personal import PersonalTensors
from peerward.tasks.rebinding import rebind_forwards


class WorkingModels:
    """With `borrowed`, the model is a user's, and all work is done on copies of it."""

    def __init__(
        self,
        model: nn.Module,
        objective: Objective | None,
        limit: float = MAX_VALUE,
        borrowed: bool = False,
        local: Sequence[str] = (),
    ) -> None:
        self.objective = objective
        self.schema = Schema(model, limit, local)
        self.personal = PersonalTensors(model, self.schema.personal, borrowed)
        self.device = model.state_dict()[self.schema.floats[0].name].device
        self.frozen_norms = frozen_norms(model)
        self._source, self._borrowed = model, borrowed
        self._ignores_autocast = False

    @property
    def classifier(self) -> Classifier | None:
        return self.objective.classifier if self.objective else None

    @property
    def task(self) -> Classifier:
        """The classifier, for code that runs only where there is one."""
        assert self.classifier is not None
        return self.classifier

    @cached_property
    def model(self) -> nn.Module:
        return self._copy() if self._borrowed else self._source

    @cached_property
    def _scratch(self) -> nn.Module:
        return self._copy()

    def _copy(self) -> nn.Module:
        twin = copy_of(self._source)
        if self._ignores_autocast:
            ignore_autocast(twin, self.device)
        return twin

    def shed_autocast(self, trial: Callable[[nn.Module], object]) -> None:
        """Audits go without the mixed precision of a user's model or loss, if `trial` shows that
        they can. In half precision, rounding can be larger than all that a round has changed."""
        used: list[bool] = []

        def note(*_: object) -> None:
            used.append(torch.is_autocast_enabled(self.device.type))

        twin = copy_of(self._source).eval()
        before_each_layer(twin, note)
        ignore_autocast(twin, self.device)
        try:
            with torch.no_grad():
                trial(twin)
        except Exception:  # Its layers differ in dtype, or a kernel takes only half precision.
            return
        self._ignores_autocast = any(used)

    def load(self, vector: Tensor, extras: Tensor | None = None) -> nn.Module:
        """The working model with this state, in evaluation mode."""
        self.schema.load(self.model, vector, extras)
        self.personal.put_in(self.model)
        return self.model.eval()

    def load_scratch(self, vector: Tensor) -> nn.Module:
        """A second model, for comparing two states."""
        self.schema.load(self._scratch, vector)
        self.personal.put_in(self._scratch)
        return self._scratch.eval()

    @contextmanager
    def auditing(self) -> Iterator[None]:
        """Gives an audit what it needs, whatever the user's loop has switched on or off."""
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.enable_grad())
            stack.enter_context(run_eagerly(self._source))
            if torch.amp.is_autocast_available(self.device.type):
                stack.enter_context(outside_autocast(self.device))
            if any(isinstance(module, nn.RNNBase) for module in self._source.modules()):
                # cuDNN refuses a backward pass through a recurrent layer in evaluation mode.
                stack.enter_context(torch.backends.cudnn.flags(enabled=False))
            yield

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

    def audit_data(self, batches: Sequence[Any]) -> Samples | Sequence[Any]:
        """Audit batches as a rule gets them: as samples for a classifier, or else as they are."""
        if self.objective is None or self.classifier is None:
            return [to_device(batch, self.device) for batch in batches]
        return Samples.joined([self.objective.samples(b) for b in batches]).to(self.device)


@torch.no_grad()
def copy_of(model: nn.Module, trainable: Iterable[Tensor] = ()) -> nn.Module:
    """A copy that has no gradients, and shares the frozen weights that are not in `trainable`."""
    thawed = set(map(id, trainable))
    frozen = (p for p in model.parameters() if not p.requires_grad and id(p) not in thawed)
    memo: dict[int, Any] = {id(p): p for p in frozen}
    for module in model.modules():
        for value in vars(module).values():
            # Pruning and weight norm keep a computed weight, which cannot be copied with its
            # graph and is computed again on every call.
            if isinstance(value, Tensor) and not value.is_leaf:
                memo[id(value)] = value.detach()
            elif isinstance(value, torch.distributed.ProcessGroup):
                memo[id(value)] = value
    twin = copy.deepcopy(model, memo)
    rebind_forwards(twin, memo)
    for module in twin.modules():
        # To evaluate on some CPUs, bitsandbytes would repack and round the weights that are shared.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            vars(module)["support_avx512bf16_for_cpu"] = False
    # TorchScript copies its parameters as plain tensors.
    for original, parameter in zip(model.parameters(), twin.parameters(), strict=True):
        parameter.requires_grad_(original.requires_grad or id(original) in thawed)
    return twin


def frozen_norms(model: nn.Module) -> list[str]:
    """The names of the normalisation layers that training must leave in evaluation mode: those
    whose parameters are all frozen, and those in evaluation mode within a model that trains."""
    names = []
    for name, module in model.named_modules():
        if getattr(module, "running_mean", None) is not None:
            flags = [parameter.requires_grad for parameter in module.parameters()]
            if (flags and not any(flags)) or (model.training and not module.training):
                names.append(name)
    return names


@contextmanager
def run_eagerly(model: nn.Module) -> Iterator[None]:
    """Trials and audits use many shapes and hooks, for each of which a model would recompile."""
    compiler: Any = sys.modules.get("torch._dynamo.eval_frame")
    compiled = compiler and any(
        isinstance(module, compiler.OptimizedModule) or getattr(module, "_compiled_call_impl", None)
        for module in model.modules()
    )
    if compiled:
        with torch.compiler.set_stance("force_eager"):
            yield
    else:
        yield
