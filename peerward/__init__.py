"""Peer-to-peer federated learning that stays clean when peers are hostile.

The names in `__all__` are the public interface. Every module below this one is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from peerward.core.errors import InputError, RunError

if TYPE_CHECKING:
    from peerward.core.verdict import Verdict
    from peerward.defences.base import Decision, Rule
    from peerward.defences.classic.functional import aggregate
    from peerward.integrations.huggingface import PeerCallback
    from peerward.integrations.lightning import LightningCallback
    from peerward.joining.join import join
    from peerward.joining.two_models import audit
    from peerward.lab.attacks.base import Attack, Backdoor
    from peerward.launch.api import run
    from peerward.peer.public import Peer
    from peerward.tasks.own.short_form import classifier
    from peerward.tasks.own.task import Task

__version__ = "0.2.0"
__all__ = [
    "Attack",
    "Backdoor",
    "Decision",
    "InputError",
    "LightningCallback",
    "Peer",
    "PeerCallback",
    "Rule",
    "RunError",
    "Task",
    "Verdict",
    "aggregate",
    "audit",
    "classifier",
    "join",
    "run",
]

# These are resolved on first use, so that importing the package does not import torch.
_HOMES = {
    "Attack": "lab.attacks.base",
    "Backdoor": "lab.attacks.base",
    "Decision": "defences.base",
    "LightningCallback": "integrations.lightning",
    "Peer": "peer.public",
    "PeerCallback": "integrations.huggingface",
    "Rule": "defences.base",
    "Task": "tasks.own.task",
    "Verdict": "core.verdict",
    "aggregate": "defences.classic.functional",
    "audit": "joining.two_models",
    "classifier": "tasks.own.short_form",
    "join": "joining.join",
    "run": "launch.api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'peerward' has no attribute {name!r}")
    return getattr(import_module(f"peerward.{_HOMES[name]}"), name)
