"""One node as one torchrun rank. Hosts need no shared disk: rank 0 gathers the logs."""

import json
import threading
import time
import zlib
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from peerward.core.errors import InputError, RunError, listed
from peerward.core.event_log import LOG
from peerward.core.events import Missing
from peerward.core.files import locked, write_text
from peerward.core.machine import keep_freed_memory, start_device, threads_for
from peerward.lab import folder
from peerward.lab.experiment import Experiment
from peerward.lab.plan import make_plan
from peerward.lab.setup import Setup
from peerward.launch.prepare import Prepared, prepare, title
from peerward.launch.progress import Progress
from peerward.net.codec import Codec
from peerward.net.dist import DistTransport
from peerward.net.mailbox import Mailbox
from peerward.net.rendezvous import Ranks, Rendezvous
from peerward.runs.record import Record, node_folder
from peerward.runs.stored import CONFIG

_VALUE_BYTES = 1 << 20  # The store refuses large values.


def _fitted(experiment: Experiment, ranks: Ranks) -> Experiment:
    graph = experiment.graph
    if graph.nodes is None and graph.path is None:
        graph = graph.model_copy(update={"nodes": ranks.world})
    transport = "nccl" if experiment.transport == "nccl" else "gloo"
    return experiment.model_copy(update={"graph": graph, "transport": transport})


def run_worker(
    experiment: Experiment, out: Path, resume: bool, ranks: Ranks
) -> dict[str, Any] | None:
    """Returns the summary at rank 0."""
    with ExitStack() as held:
        return _run_rank(experiment, out, resume, ranks, held)


def _run_rank(
    experiment: Experiment, out: Path, resume: bool, ranks: Ranks, held: ExitStack
) -> dict[str, Any] | None:
    began = time.monotonic()
    keep_freed_memory()
    experiment = _fitted(experiment, ranks)
    plan = make_plan(experiment)
    if len(plan.nodes) != ranks.world:
        raise InputError(
            f"The graph has {len(plan.nodes)} nodes and torchrun started {ranks.world} ranks. "
            "Make them equal."
        )
    prepared = prepare(plan, out, ranks.local_world, describes=ranks.local_rank == 0)
    setup, assignment = prepared.setup, prepared.assignments[ranks.rank]
    rendezvous = Rendezvous(ranks, experiment.network.startup)
    _agree(rendezvous, setup)
    folder.check(out, experiment, resume or rendezvous.has_run)
    opening = prepared.opening()
    _make_folder(rendezvous, prepared, held)

    torch.set_num_threads(threads_for(experiment.threads, ranks.local_world))
    device = start_device(experiment.device, ranks.local_rank)

    def connect(codec: Codec, mailbox: Mailbox) -> DistTransport:
        store, neighbours = rendezvous.store, assignment.neighbours
        world = ranks.world if experiment.transport == "nccl" else None
        return DistTransport(ranks.rank, neighbours, codec, mailbox, store, world, fragile=True)

    trainer = setup.start(assignment, device, out, connect)
    rendezvous.gather("linked")
    if ranks.rank:
        trainer.run()
        _post_log(rendezvous, node_folder(out, ranks.rank) / LOG)
        return None
    remote = frozenset(n for n in plan.nodes if not node_folder(out, n).exists())
    with Progress(prepared.record(), title(plan), quiet=False) as progress:
        for text in opening:
            progress.say(text)
        finished = threading.Event()

        def show() -> None:
            while not finished.wait(0.25):
                progress.poll(remote)

        view = threading.Thread(target=show, daemon=True)
        view.start()
        trainer.run()
        stalled = _gather_logs(rendezvous, experiment, out, prepared.plan["nodes"])
        finished.set()
        view.join()
        progress.poll()
    final = prepared.record()
    summary = folder.conclude(out, final, time.monotonic() - began)
    if stalled:
        places = (f"rank {rank} in round {number}" for rank, number in sorted(stalled.items()))
        raise RunError(f"Stalled: {listed(places)}. The others finished; see {out}.")
    final.require_mixing()
    return summary


def _agree(rendezvous: Rendezvous, setup: Setup) -> None:
    ours = {**setup.agreement(), **folder.binding(setup.experiment)}
    # Paths may differ from host to host.
    ours = {key: value for key, value in ours.items() if not str(value).startswith("/")}
    first = json.loads(rendezvous.gather("settings", json.dumps(ours))[0])
    for key in ours | first:
        if ours.get(key) != first.get(key):
            raise InputError(
                f"{key} is {ours.get(key)!r} at rank {rendezvous.ranks.rank} and "
                f"{first.get(key)!r} at rank 0. Give every host the same file."
            )


def _make_folder(rendezvous: Rendezvous, prepared: Prepared, held: ExitStack) -> None:
    """Every rank has checked the folder before any makes it. A restart resumes this job's run."""
    ranks = rendezvous.ranks
    rendezvous.gather("checked")
    if ranks.rank == 0:
        held.enter_context(locked(prepared.out))
        rendezvous.mark_run()
        prepared.create_folder()
    rendezvous.gather("made")
    if ranks.local_rank == 0 and not (prepared.out / CONFIG).exists():
        prepared.create_folder()


def _post_log(rendezvous: Rendezvous, path: Path) -> None:
    packed, key = zlib.compress(path.read_bytes()), f"log/{rendezvous.ranks.rank}"
    parts = [packed[at : at + _VALUE_BYTES] for at in range(0, len(packed), _VALUE_BYTES)]
    for number, part in enumerate(parts):
        rendezvous.store.set(f"{key}/{number}", part)  # type: ignore[arg-type]
    rendezvous.store.set(key, str(len(parts)))


def _gather_logs(
    rendezvous: Rendezvous, experiment: Experiment, out: Path, nodes: list[dict[str, Any]]
) -> dict[int, int]:
    """Waits for each rank, unless its neighbours went on without it; returns those, by round."""
    store, rounds = rendezvous.store, experiment.training.rounds
    waiting, active = set(range(1, rendezvous.ranks.world)), time.monotonic()
    missed: dict[int, int] = {}
    arrived = {0}
    while True:
        record = Record(out, [nodes[rank] for rank in arrived], rounds)
        events = [event for event in record.refresh() if isinstance(event, Missing)]
        for sender in {event.sender for event in events if event.round == rounds}:
            missed[sender] = min(event.round for event in events if event.sender == sender)
        if not waiting or (
            waiting <= missed.keys() and time.monotonic() - active > experiment.network.patience
        ):
            return {rank: missed[rank] for rank in waiting}
        time.sleep(0.05)
        arrived = {rank for rank in waiting if store.check([f"log/{rank}"])}
        for rank in arrived:
            parts = (store.get(f"log/{rank}/{n}") for n in range(int(store.get(f"log/{rank}"))))
            node_folder(out, rank).mkdir(parents=True, exist_ok=True)
            write_text(node_folder(out, rank) / LOG, zlib.decompress(b"".join(parts)).decode())
            waiting.remove(rank)
            active = time.monotonic()
