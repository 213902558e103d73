"""Finds the last layers of any classifier by watching a forward pass."""

from collections import deque
from typing import Self

from torch import Tensor, nn

from peerward.core.errors import InputError

_WEIGHTED = (nn.Linear, nn.Conv1d, nn.Conv2d)


class Head:
    """Within the block, run the model once; then read what its last two layers saw."""

    def __init__(self, model: nn.Module) -> None:
        self._layers = [module for module in model.modules() if isinstance(module, _WEIGHTED)]
        if not self._layers:
            raise InputError(
                "The probe scores need a Linear or Conv layer that they can watch, which a "
                "TorchScript model hides. Use another defence, such as ward."
            )
        self._calls: deque[tuple[nn.Module, Tensor, Tensor]] = deque(maxlen=2)

    def __enter__(self) -> Self:
        self._hooks = [layer.register_forward_hook(self._note) for layer in self._layers]
        return self

    def __exit__(self, *_: object) -> None:
        for hook in self._hooks:
            hook.remove()

    def _note(self, layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        # An in-place activation would overwrite the output.
        self._calls.append((layer, inputs[0], output.clone()))

    @property
    def layer(self) -> nn.Module:
        return self._calls[-1][0]

    @property
    def features(self) -> Tensor:
        """What the last layer took."""
        return self._calls[-1][1]

    @property
    def hidden(self) -> Tensor:
        """What the layer before it gave, ahead of its activation."""
        return self._calls[0][2].flatten(1)
