"""Turns torch's mixed precision on, or keeps it out of work that must not depend on it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

import torch
from torch import nn


def mixed_precision(device: torch.device, is_wanted: bool) -> AbstractContextManager[object]:
    """bfloat16 has float32's range, so no loss needs scaling."""
    return torch.autocast(device.type, torch.bfloat16) if is_wanted else nullcontext()


@contextmanager
def outside_autocast(device: torch.device) -> Iterator[None]:
    """Runs a block as if no `autocast` block were open around it.

    torch caches cast weights until the outermost such block ends, and does not notice when a weight
    changes. Here each block that a model or a loss opens is the outermost, so its cache ends with
    it.
    """
    was_enabled = torch.is_autocast_enabled(device.type)
    depth = torch.autocast_increment_nesting() - 1
    for _ in range(depth + 1):
        torch.autocast_decrement_nesting()
    torch.set_autocast_enabled(device.type, False)
    torch.clear_autocast_cache()
    try:
        yield
    finally:
        torch.set_autocast_enabled(device.type, was_enabled)
        for _ in range(depth):
            torch.autocast_increment_nesting()


def ignore_autocast(model: nn.Module, device: torch.device) -> ExitStack:
    """Makes each layer run in its own dtype, whoever has opened an `autocast` block around it.
    Closing the result undoes that."""

    def switch_off(*_: object) -> None:
        torch.set_autocast_enabled(device.type, False)

    return before_each_layer(model, switch_off)


def before_each_layer(model: nn.Module, hook: Callable[..., None]) -> ExitStack:
    """Adds a forward pre-hook to all but scripted layers, which take none. Closing the result
    removes it."""
    hooks = ExitStack()
    for module in model.modules():
        if not isinstance(module, torch.jit.ScriptModule):
            hooks.enter_context(module.register_forward_pre_hook(hook))
    return hooks
