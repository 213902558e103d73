"""Every node in this one process and on one device, each driven as it would be in its own."""

from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from peerward.core.machine import device_for, threads_for
from peerward.lab.member import enlist, mailbox_for
from peerward.lab.runner import Runner
from peerward.lab.setup import Assignment, Setup
from peerward.net.mailbox import Mailbox
from peerward.net.transport import MemoryTransport
from peerward.runs.record import node_folder


def simulate(
    setup: Setup, assignments: Sequence[Assignment], out: Path, tick: Callable[[], object]
) -> None:
    experiment = setup.experiment
    mailboxes: dict[int, Mailbox] = {}
    device, runners = device_for(experiment.device, 0), []
    for assignment in assignments:
        node, store = enlist(setup, assignment, device, node_folder(out, assignment.node))
        mailboxes[node.id] = mailbox_for(node, experiment)
        transport = MemoryTransport(
            assignment.node, assignment.neighbours, setup.codec(device), mailboxes
        )
        runners.append(Runner(node, transport, store))
    threads = torch.get_num_threads()
    torch.set_num_threads(threads_for(experiment.threads, len(assignments)))
    try:
        for number in range(
            min(r.node.rounds_done for r in runners) + 1, experiment.training.rounds + 1
        ):
            _round(runners, number)
            tick()
    finally:
        torch.set_num_threads(threads)
    for runner in runners:
        runner.store.end(runner.node)


def _round(runners: list[Runner], number: int) -> None:
    due = [runner for runner in runners if runner.node.rounds_done < number]
    for runner in due:
        runner.transport.open(number)
    # After a resume, some nodes may have finished this round already.
    for runner in runners:
        if runner.node.rounds_done == number:
            runner.resend()
    for runner in due:
        for other in runner.node.neighbours:
            runner.transport.mailbox.heard(other, position=runners[other].node.rounds_done + 1)
    rounds = [runner.steps(number) for runner in due]
    while rounds:
        rounds = [steps for steps in rounds if next(steps, True) is None]
