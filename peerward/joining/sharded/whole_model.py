"""An unsharded copy of a sharded model, in host memory."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from peerward.tasks.rebinding import rebind_forwards

# torch keeps FSDP's own objects in a module's attributes whose names begin so.
_FSDP_ATTRIBUTES = "__composable_api"


def unsharded_copy(model: nn.Module) -> nn.Module:
    """Its parameters have no values yet. FSDP forbids `deepcopy` of its modules, so each module is
    made anew in its first class, and gets a copy of all that is not FSDP's."""
    copies: dict[int, Any] = {}
    for parameter in model.parameters():
        values = torch.empty(parameter.shape, dtype=parameter.dtype)
        copies[id(parameter)] = nn.Parameter(values, parameter.requires_grad)
    for module in model.modules():
        first = next(kind for kind in type(module).__mro__ if not issubclass(kind, FSDPModule))
        copies[id(module)] = object.__new__(first)
        for value in (*vars(module).values(), *module.buffers(recurse=False)):
            if isinstance(value, Tensor):
                copies.setdefault(id(value), value.detach().to("cpu", copy=True))
    for module in model.modules():
        copies[id(module)].__setstate__(copy.deepcopy(_without_fsdp(module), copies))
    rebind_forwards(copies[id(model)], copies)
    return copies[id(model)]


def _without_fsdp(module: nn.Module) -> dict[str, Any]:
    attributes = {}
    for name, value in module.__getstate__().items():
        if name.endswith("_hooks") and isinstance(value, dict):
            attributes[name] = type(value)(each for each in value.items() if not _is_fsdps(each[1]))
        elif not name.startswith(_FSDP_ATTRIBUTES):
            attributes[name] = value
    return attributes


def _is_fsdps(hook: Any) -> bool:
    return "fsdp" in getattr(getattr(hook, "hook", hook), "__module__", "")
