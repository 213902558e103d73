"""The models that states are loaded into, to be trained, audited or scored.

Nodes keep their states as vectors, so all the nodes of one process can share these.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from peerward.core.autocast import before_each_layer, ignore_autocast, outside_autocast
from peerward.core.dither import wide
from peerward.core.machine import CPU
from peerward.core.state import MAX_VALUE, Schema, State
from peerward.tasks.base import Batch, Classification, Classifier, Objective, Samples
from peerward.tasks.batches import to_device
from peerward.tasks.personal import PersonalTensors
from peerward.tasks.twin import Twin


class WorkingModels:
    """With `borrowed`, the model is a user's, and all work is done on copies of it.

    States are held on `home`: the model's device or, with `on_host`, the CPU. A borrowed model
    `leaves_weights_alone` if a trial has shown that running it edits none of them. Its copies can
    then use a state's own memory, or the model's while that holds the state `in_source`.
    """

    def __init__(
        self,
        model: nn.Module,
        objective: Objective | None,
        limit: float = MAX_VALUE,
        borrowed: bool = False,
        local: Sequence[str] = (),
        on_host: bool = False,
    ) -> None:
        self.objective = objective
        self.schema = Schema(model, limit, local)
        self.personal = PersonalTensors(model, self.schema.personal, borrowed)
        self.device = model.state_dict()[self.schema.floats[0].name].device
        self.frozen_norms = frozen_norms(model)
        self._source, self._borrowed = model, borrowed
        self.home = CPU if on_host else self.device
        self.leaves_weights_alone = False
        self.in_source: Tensor | None = None
        self._ignores_autocast = False
        self._twins: dict[int, Twin] = {}

    @property
    def classifier(self) -> Classifier | None:
        return self.objective.classifier if self.objective else None

    @property
    def task(self) -> Classifier:
        """The classifier, for code that runs only where there is one."""
        assert self.classifier is not None
        return self.classifier

    @property
    def audit_objective(self) -> Objective:
        """The objective that takes what `audit_data` gives."""
        assert self.objective is not None
        return Classification(self.classifier) if self.classifier else self.objective

    @property
    def model(self) -> nn.Module:
        """The working model. That of a borrowed model has no weights until a state is loaded."""
        return self._twin(0).module if self._borrowed else self._source

    def _twin(self, place: int) -> Twin:
        if place not in self._twins:
            self._twins[place] = Twin(self._source, self.schema)
            if self._ignores_autocast:
                ignore_autocast(self._twins[place].module, self.device)
        return self._twins[place]

    def make_twins(self) -> None:
        """Call it before the model gets hooks that its copies must not have."""
        self._twin(0), self._twin(1)

    def release(self) -> None:
        """Frees the weights of the copies."""
        self.in_source = None
        for twin in self._twins.values():
            twin.release()

    def shed_autocast(self, trial: Callable[[nn.Module], object], state: Tensor) -> None:
        """Audits go without the mixed precision of a user's model or loss, if `trial` shows that
        they can. In half precision, rounding can be larger than all that a round has changed."""
        used: list[bool] = []

        def note(*_: object) -> None:
            used.append(torch.is_autocast_enabled(self.device.type))

        twin = Twin(self._source, self.schema)
        twin.take(self._private(state), may_share=True)
        before_each_layer(twin.module, note)
        ignore_autocast(twin.module, self.device)
        try:
            with torch.no_grad():
                trial(twin.module.eval())
            self._ignores_autocast = any(used)
        except Exception:  # Its layers differ in dtype, or a kernel takes only half precision.
            pass
        twin.release()

    def read(self, model: nn.Module) -> State:
        return self.schema.read(model, self.home)

    def widened(self, vector: Tensor) -> Tensor:
        """A state as users' code gets it: in float32 or wider, on the model's device."""
        return vector.to(self.device, wide(vector.dtype))

    def load(self, vector: Tensor, extras: Tensor | None = None) -> nn.Module:
        """The working model with this state, in evaluation mode. It may be trained."""
        if self._borrowed:
            return self._loaded(0, vector)
        self.schema.load(self._source, vector, extras)
        return self._ready(self._source)

    def load_scratch(self, vector: Tensor) -> nn.Module:
        """A second model, for comparing two states."""
        return self._loaded(1, vector)

    def view(self, vector: Tensor) -> nn.Module:
        """As `load`, for a model that will not be trained, and so may need no memory."""
        return self._viewed(0, vector) if self._borrowed else self.load(vector)

    def view_scratch(self, vector: Tensor) -> nn.Module:
        return self._viewed(1, vector)

    def _loaded(self, place: int, vector: Tensor) -> nn.Module:
        twin = self._twin(place)
        if self._borrowed:
            twin.release()
            twin.take(self._private(vector), may_share=vector.is_cpu)
        else:
            twin.take(vector, may_share=False)
        return self._ready(twin.module)

    def _viewed(self, place: int, vector: Tensor) -> nn.Module:
        if not self.leaves_weights_alone:
            return self._loaded(place, vector)
        twin = self._twin(place)
        if vector is self.in_source:
            twin.share_source()
        else:
            twin.take(vector, may_share=True)
        return self._ready(twin.module)

    def _private(self, vector: Tensor) -> Tensor:
        """On a CPU, a copy in one large buffer, since the C library may keep smaller ones."""
        return self.schema.blank(CPU).copy_(vector) if self.device == CPU else vector

    def _ready(self, model: nn.Module) -> nn.Module:
        self.personal.put_in(model)
        return model.eval()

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
