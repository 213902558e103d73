"""Tells of every step that a torch optimiser takes in this process."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

Watcher = Callable[[Any], None]
_before: list[Watcher] = []
_after: list[Watcher] = []


@cache
def _register() -> None:
    """Only once, since torch's own list of hooks must not change while another thread steps."""
    register_optimizer_step_pre_hook(partial(_tell, _before))
    register_optimizer_step_post_hook(partial(_tell, _after))


def _tell(watchers: list[Watcher], optimiser: Any, *_: object) -> None:
    for watcher in tuple(watchers):
        watcher(optimiser)


@contextmanager
def watching_steps(watcher: Watcher, after: bool = False) -> Iterator[None]:
    """`watcher` gets the optimiser before each step, and may raise to stop it, or `after` it."""
    _register()
    watchers = _after if after else _before
    watchers.append(watcher)
    try:
        yield
    finally:
        watchers.remove(watcher)
