"""Finds the layer of a network whose inputs the slope detector reads."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from peerward.tasks.base import Samples
from peerward.tasks.working_models import WorkingModels

# A layer's name, with the channels, rows and columns of the feature map that it reads, if any.
Layer = tuple[str, torch.Size | None]


class _LastMap(torch.overrides.TorchFunctionMode):
    """Notes the shape of the last map that an operation has read. Hooks would miss pooling that is
    done by a function."""

    shape = torch.Size((0, 0, 0))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if args and isinstance(args[0], Tensor) and args[0].ndim == 4:
            self.shape = args[0].shape[1:]
        return func(*args, **kwargs or {})


def find_layer(models: WorkingModels, state: Tensor, samples: Samples) -> Layer | None:
    """The linear layer that reads the flattened feature map. In a model that has none, or pools
    over the whole picture, it is the last but one linear or convolutional layer."""
    model, last = models.view_scratch(state), _LastMap()
    order, read, maps = list[str](), list[Tensor](), list[Layer]()

    def record(name: str, layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        # A layer that reads an earlier layer's input again is a shortcut, and is passed over.
        if not any(new is old for new in inputs for old in read):
            order.append(name)
            read.extend(inputs)
        # The first layer reads raw pixels, where honest sites differ from place to place too.
        has_places = len(order) > 1 and min(last.shape[1:]) > 1
        is_flat = inputs and inputs[0].shape[1:] == (last.shape.numel(),)
        if type(layer) is nn.Linear:
            maps.extend([(name, last.shape)] if has_places and is_flat else [])
            last.shape = _LastMap.shape  # A later layer may be as wide by chance.

    with ExitStack() as hooks, last:
        for name, layer in model.named_modules():
            if type(layer) in (nn.Linear, nn.Conv1d, nn.Conv2d):
                hooks.enter_context(layer.register_forward_pre_hook(partial(record, name)))
        models.logits(model, samples[:2])
    if maps:
        return maps[0]
    return (order[-2], None) if len(order) > 1 else None
