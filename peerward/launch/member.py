"""The life of one node in a process of its own, however that process was started."""

from collections.abc import Callable
from pathlib import Path

import torch

from peerward.config.experiment import Experiment
from peerward.errors import RunError
from peerward.launch.assembly import Assembly, Post
from peerward.node.core import Node
from peerward.node.runner import Runner
from peerward.node.store import Store
from peerward.protocol.mailbox import Mailbox
from peerward.signals import Stopped


def mailbox_for(node: Node, experiment: Experiment) -> Mailbox:
    """Open at the round that the node will run next."""
    mailbox = Mailbox(node.neighbours, experiment.training.rounds, experiment.network)
    mailbox.open(node.rounds_done + 1)
    return mailbox


def enlist(
    assembly: Assembly,
    post: Post,
    device: torch.device,
    folder: Path,
    new_secret: Callable[[], str] | None = None,
) -> tuple[Node, Store]:
    """The node as its folder last knew it, or a new one."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
    store = Store(folder, assembly.experiment.checkpoints)
    saved = store.saved(device)
    node = assembly.node(post, device, saved["secret"] if saved else new_secret and new_secret())
    try:
        store.begin(node, saved, post.role)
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
