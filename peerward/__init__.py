"""Peer-to-peer federated learning that stays clean when peers are hostile.

The names in `__all__` are the public interface. Every module below this one is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from peerward.core.errors import InputError, RunError

if TYPE_CHECKING:
    from peerward.defences.base import Decision, Rule, Verdict
    from peerward.defences.classic.functional import aggregate
    from peerward.lab.attacks.base import Attack, Backdoor
    from peerward.launch.api import run
    from peerward.tasks.custom import classifier

__all__ = [
    "Attack",
    "Backdoor",
    "Decision",
    "InputError",
    "Rule",
    "RunError",
    "Verdict",
    "aggregate",
    "classifier",
    "run",
]

# These are resolved on first use, so that importing the package does not import torch.
_HOMES = {
    "Attack": "lab.attacks.base",
    "Backdoor": "lab.attacks.base",
    "Decision": "defences.base",
    "Rule": "defences.base",
    "Verdict": "defences.base",
    "aggregate": "defences.classic.functional",
    "classifier": "tasks.custom",
    "run": "launch.api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'peerward' has no attribute {name!r}")
    return getattr(import_module(f"peerward.{_HOMES[name]}"), name)
