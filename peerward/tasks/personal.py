"""The tensors that a site trains and keeps to itself, which the setting `local` names."""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor, nn


class PersonalTensors:
    """Their values are those in a `borrowed` model, which its user trains. A node's own model is
    also loaded with other states, so there they are held apart."""

    def __init__(self, model: nn.Module, names: Collection[str], borrowed: bool) -> None:
        self._model = model
        self._names = sorted(names)
        self._held = None if borrowed else self._copied_from(model)

    def __bool__(self) -> bool:
        return bool(self._names)

    def _copied_from(self, model: nn.Module) -> dict[str, Tensor]:
        return {name: tensor.clone() for name, tensor in self._of(model).items()}

    def _of(self, model: nn.Module) -> dict[str, Tensor]:
        tensors = model.state_dict() if self._names else {}
        return {name: tensors[name] for name in self._names}

    def take_from(self, trained: nn.Module) -> None:
        self._held = self._copied_from(trained)

    @torch.no_grad()
    def put_in(self, model: nn.Module) -> None:
        values = self.state_dict()
        for name, tensor in self._of(model).items():
            tensor.copy_(values[name])

    def state_dict(self) -> dict[str, Tensor]:
        return self._of(self._model) if self._held is None else self._held

    @torch.no_grad()
    def load_state_dict(self, values: Mapping[str, Tensor]) -> None:
        for name, tensor in self.state_dict().items():
            tensor.copy_(values[name])
