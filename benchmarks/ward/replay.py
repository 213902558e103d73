"""Runs a rule on a recording, with no training, to show its scores for each neighbour.

The rule keeps its memory from round to round. What it mixes is thrown away, so a replay cannot
show what one refusal does to the next.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from torch import Tensor

from peerward.core.errors import InputError
from peerward.core.machine import CPU
from peerward.core.randomness import seeded
from peerward.core.seeds import derive
from peerward.defences import mixing
from peerward.defences.base import Round, Verdict
from peerward.lab.attacker import Attacker
from peerward.peer.node import Node
from ward.cells import Cell
from ward.recordings import is_recorded, recorded_rounds
from ward.simulation import start_nodes


@dataclass(frozen=True)
class Replayed:
    """An honest node's verdict on one neighbour's state."""

    number: int
    node: int
    sender: int
    is_hostile: bool
    verdict: Verdict

    @property
    def role(self) -> str:
        return "hostile" if self.is_hostile else "honest"


def replay(cell: Cell) -> Iterator[Replayed]:
    """The verdicts of the cell's rule on the recording of its row and seed."""
    if not is_recorded(cell.recording):
        raise InputError(f"{cell.recording} holds no recording. Make it with --record.")
    with TemporaryDirectory() as scratch:
        peers = [trainer.node for trainer in start_nodes(cell.setup(), Path(scratch))]
    honest = {peer.id: peer for peer in peers if not isinstance(peer.hook, Attacker)}
    for number, states in recorded_rounds(cell.recording):
        if cell.rounds and number > cell.rounds:
            break
        for node, peer in honest.items():
            for sender, verdict in _verdicts(peer, number, states).items():
                yield Replayed(number, node, sender, sender not in honest, verdict)


def _verdicts(
    peer: Node, number: int, states: Mapping[int, Mapping[str, Tensor]]
) -> Mapping[int, Verdict]:
    start = states[peer.id]["start"]
    has_sent = "sent" in states[peer.id]
    own = states[peer.id].get("sent", start)
    senders = [node for node in peer.context.neighbours if "sent" in states[node]]
    inbox = {node: states[node]["sent"] for node in senders}
    view = Round(number, start, own, inbox, counted=has_sent, trained=has_sent)
    constants = mixing.unchanged_buffers(peer.schema, start, own)
    seed = derive(peer.spec.seed, peer.id, number, "audit")
    with seeded(seed, CPU), peer.spec.models.auditing():
        return mixing.mix(peer.rule, peer.schema, view, constants).verdicts


def print_replay(cell: Cell) -> None:
    """Prints each verdict, and then each score's range over honest and over hostile states."""
    print(f"## {cell.name}")
    scores: dict[tuple[str, str], list[float]] = defaultdict(list)
    refusals: dict[str, list[bool]] = defaultdict(list)
    for each in replay(cell):
        verdict = each.verdict
        outcome = "refused" if verdict.refused else "mixed"
        figures = " ".join(f"{name}={value:.3g}" for name, value in verdict.scores.items())
        place = f"round {each.number:2} node {each.node} from {each.sender}"
        print(f"{place} {each.role:7} {outcome:7} {figures} {verdict.reason}".rstrip(), flush=True)
        refusals[each.role].append(verdict.refused)
        for name, value in verdict.scores.items():
            scores[name, each.role].append(value)
    for (name, role), values in sorted(scores.items()):
        spread = f"least {min(values):.3g}, median {median(values):.3g}, most {max(values):.3g}"
        print(f"{name}, {role}: {spread}")
    for role, refused in sorted(refusals.items()):
        print(f"{role} states refused: {sum(refused)} of {len(refused)}")
