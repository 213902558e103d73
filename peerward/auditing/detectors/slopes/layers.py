"""Finds the layers of a network that the slope detector reads."""

from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from peerward.tasks.base import Samples
from peerward.tasks.working_models import WorkingModels

# A place needs this many channels to be measured, and a picture this many places on a side.
_LEAST_CHANNELS, _LEAST_SIDE = 8, 4


class Layers(NamedTuple):
    """`second_last` is the last but one linear or convolutional layer. `flattening` is the linear
    layer that reads the last feature map, whose channels, rows and columns are `map_shape`."""

    second_last: str | None = None
    flattening: str | None = None
    map_shape: torch.Size = torch.Size()

    @property
    def names(self) -> list[str]:
        """In most networks the two are one."""
        return list(dict.fromkeys(filter(None, (self.second_last, self.flattening))))


class _LastMap(torch.overrides.TorchFunctionMode):
    """Notes the shape of the last map that an operation has read. Hooks would miss pooling that is
    done by a function."""

    shape = torch.Size()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if args and isinstance(args[0], Tensor) and args[0].ndim == 4:
            self.shape = args[0].shape[1:]
        return func(*args, **kwargs or {})


def find_layers(models: WorkingModels, state: Tensor, samples: Samples) -> Layers:
    """By one traced pass. A model that pools over the whole picture has no `flattening` layer."""
    model, last = models.load_scratch(state), _LastMap()
    order, read, maps = list[str](), list[Tensor](), list[tuple[str, torch.Size]]()

    def record(name: str, layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        # A layer that reads an earlier layer's input again is a shortcut, and is passed over.
        if not any(new is old for new in inputs for old in read):
            order.append(name)
            read.extend(inputs)
        is_flat = inputs and last.shape and inputs[0].shape[1:] == (last.shape.numel(),)
        if is_flat and type(layer) is nn.Linear:
            maps.append((name, last.shape))

    with ExitStack() as hooks, last:
        for name, layer in model.named_modules():
            if type(layer) in (nn.Linear, nn.Conv1d, nn.Conv2d):
                hooks.enter_context(layer.register_forward_pre_hook(partial(record, name)))
        models.logits(model, samples[:2])
    second_last = order[-2] if len(order) > 1 and order.count(order[-2]) == 1 else None
    return (
        Layers(second_last, *maps[0]) if maps and _has_places(maps[0][1]) else Layers(second_last)
    )


def _has_places(shape: torch.Size) -> bool:
    channels, *sides = shape
    return channels >= _LEAST_CHANNELS and min(sides) >= _LEAST_SIDE
