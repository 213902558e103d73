"""The life of one node in a process of its own, however that process was started."""

from collections.abc import Callable
from pathlib import Path

import torch

from peerward.core.errors import RunError
from peerward.core.signals import Stopped
from peerward.lab.experiment import Experiment
from peerward.lab.node import Node
from peerward.lab.runner import Runner
from peerward.lab.setup import Assignment, Setup
from peerward.net.mailbox import Mailbox
from peerward.runs.store import Store


def mailbox_for(node: Node, experiment: Experiment) -> Mailbox:
    """Open at the round that the node will run next."""
    mailbox = Mailbox(node.neighbours, experiment.training.rounds, experiment.network)
    mailbox.open(node.rounds_done + 1)
    return mailbox


def enlist(
    setup: Setup,
    assignment: Assignment,
    device: torch.device,
    folder: Path,
    new_secret: Callable[[], str] | None = None,
) -> tuple[Node, Store]:
    """The node as its folder last knew it, or a new one."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
    store = Store(folder, setup.experiment.checkpoints)
    saved = store.saved(device)
    node = setup.node(assignment, device, saved["secret"] if saved else new_secret and new_secret())
    try:
        store.begin(node, saved, assignment.role)
    except OSError as error:
        raise disk_error(folder, error) from None
    return node, store


def serve(runner: Runner) -> None:
    """Runs every round that is left, then closes the transport."""
    try:
        runner.run()
    except (Stopped, KeyboardInterrupt):
        runner.store.interrupt(runner.node)
        raise
    except OSError as error:
        raise disk_error(runner.store.folder, error) from None
    runner.transport.close()


def disk_error(folder: Path, error: OSError) -> RunError:
    return RunError(
        f"Cannot write in {folder}: {error.strerror or error}. Finished rounds are safe. "
        "Free some space and run again with --resume."
    )
