"""Tells of every step that a torch optimiser is about to take in this process."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from torch.optim.optimizer import register_optimizer_step_pre_hook

_watchers: list[Callable[[Any], None]] = []


@cache
def _register() -> None:
    """Only once, since torch's own list of hooks must not change while another thread steps."""

    def before_step(optimiser: Any, *_: object) -> None:
        for watcher in tuple(_watchers):
            watcher(optimiser)

    register_optimizer_step_pre_hook(before_step)


@contextmanager
def watching_steps(watcher: Callable[[Any], None]) -> Iterator[None]:
    """`watcher` gets the optimiser, and may raise to stop its step."""
    _register()
    _watchers.append(watcher)
    try:
        yield
    finally:
        _watchers.remove(watcher)
