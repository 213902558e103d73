"""Every node in this one process and on one device, each driven as it would be in its own."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch

from peerward.core.machine import start_device, threads_for
from peerward.lab.cohort import Cohort
from peerward.lab.setup import Assignment, Setup
from peerward.lab.trainer import Trainer
from peerward.net.codec import Codec
from peerward.net.mailbox import Mailbox
from peerward.net.transport import MemoryTransport


def start_all(setup: Setup, assignments: Sequence[Assignment], out: Path) -> list[Trainer]:
    device, mailboxes = start_device(setup.experiment.device, 0), dict[int, Mailbox]()

    def connect(assignment: Assignment, codec: Codec, mailbox: Mailbox) -> MemoryTransport:
        mailboxes[assignment.node] = mailbox
        return MemoryTransport(assignment.node, assignment.neighbours, codec, mailboxes)

    return [setup.start(each, device, out, partial(connect, each)) for each in assignments]


def simulate(
    setup: Setup, assignments: Sequence[Assignment], out: Path, tick: Callable[[], object]
) -> None:
    experiment, trainers = setup.experiment, start_all(setup, assignments, out)
    cohort = cohort_of(trainers)
    threads = torch.get_num_threads()
    torch.set_num_threads(threads_for(experiment.threads, len(trainers)))
    try:
        first = min(trainer.node.next_message for trainer in trainers)
        for number in range(first, experiment.training.rounds + experiment.closing_rounds + 1):
            run_round(trainers, number, cohort)
            tick()
    finally:
        torch.set_num_threads(threads)
    for trainer in trainers:
        trainer.close()


def cohort_of(trainers: list[Trainer]) -> Cohort | None:
    """There is none on a CPU. Nothing would be gained, and the bits are the other transports'."""
    models = trainers[0].node.spec.models
    return None if models.device.type == "cpu" else Cohort(models)


def run_round(trainers: list[Trainer], number: int, cohort: Cohort | None = None) -> None:
    nodes = {trainer.node.id: trainer.node for trainer in trainers}
    due = [trainer for trainer in trainers if trainer.node.next_message <= number]
    for trainer in due:
        trainer.node.transport.open(number)
    # After a resume, some nodes may have finished this round already.
    for node in nodes.values():
        if node.next_message == number + 1:
            node.resend()
    for trainer in due:
        for other in trainer.node.neighbours:
            trainer.node.transport.mailbox.heard(other, position=nodes[other].next_message)
    for trainer in due:
        trainer.begin_and_train(cohort)
    if cohort:
        cohort.train()
    # Nothing may wait here, so a node sends only once all that it would wait for has been sent.
    watchers = []
    for trainer in due:
        if trainer.attacker and trainer.attacker.watches(trainer.node):
            watchers.append(trainer.node)
        else:
            trainer.node.send()
    for node in watchers:
        node.send()
    for trainer in due:
        trainer.mix_and_finish()
