"""The gradients that a script is still accumulating, which a checkpoint must hold."""

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from peerward.core.attributes import is_dtensor, parameters_of


class Gradients:
    """A gradient is *spent* if it is zero, or has not changed since `join` or since an optimiser
    stepped by it. Many loops leave those in place. They are as large as the model, so they are not
    kept, and come back as zeros."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._applied: dict[int, tuple[weakref.ref[Tensor], int]] = {}
        self._note_applied(model.parameters())

    def note_step(self, optimiser: Any) -> None:
        self._note_applied(parameters_of(optimiser))

    def _note_applied(self, parameters: Iterable[Tensor]) -> None:
        for parameter in parameters:
            if (gradient := parameter.grad) is not None and not gradient.is_inference():
                self._applied[id(parameter)] = weakref.ref(gradient), gradient._version

    def _is_spent(self, parameter: Tensor, gradient: Tensor) -> bool:
        applied, version = self._applied.get(id(parameter), (None, 0))
        is_applied = applied and applied() is gradient and version == gradient._version
        # One rank cannot tell whether a sharded gradient is zero.
        return bool(is_applied or not (is_dtensor(gradient) or gradient.any()))

    def state_dict(self) -> dict[str, Any]:
        unspent, spent = {}, []
        for name, parameter in self._model.named_parameters():
            if (gradient := parameter.grad) is None or gradient.is_sparse:
                continue
            if self._is_spent(parameter, gradient):
                spent.append(name)
            else:
                unspent[name] = gradient
        return {"gradients": unspent, "spent gradients": spent}

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any]) -> None:
        unspent, spent = state["gradients"], set(state["spent gradients"])
        for name, parameter in self._model.named_parameters():
            parameter.grad = (
                torch.zeros_like(parameter) if name in spent or name in unspent else None
            )
            if name in unspent and parameter.grad is not None:
                parameter.grad.copy_(unspent[name])
            else:
                self._note_applied([parameter])
