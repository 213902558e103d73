"""A job of several ranks as one site. Rank 0 is the peer, and the others get its results."""

from contextlib import ExitStack
from dataclasses import asdict
from types import TracebackType
from typing import Any, Self

import torch
from torch import nn

from peerward.core.errors import InputError, RunError
from peerward.core.machine import CPU
from peerward.core.state import Schema, blank
from peerward.defences.base import Verdict
from peerward.joining.ranks import Job
from peerward.joining.script_peer import ScriptPeer
from peerward.runs.kept import Generators, Kept, pack, unpack


class RankGenerators:
    """Each rank draws its own random numbers. Rank 0 checkpoints the generators of them all, as
    the other ranks may have no disk in common with it."""

    def __init__(self) -> None:
        self.states: list[Any] = []

    def state_dict(self) -> list[Any]:
        return self.states

    def load_state_dict(self, states: list[Any]) -> None:
        self.states = states


class JobSite:
    """What `join` returns at every rank. It has the public members of a `Peer`."""

    def __init__(
        self,
        job: Job,
        peer: ScriptPeer | None,
        model: nn.Module,
        schema: Schema,
        kept: Kept,
        generators: Generators,
        of_all_ranks: RankGenerators,
        closes: bool,
    ) -> None:
        self._closes = closes
        self._job: Job | None = job
        self._peer, self._model, self._schema = peer, model, schema
        self._generators, self._of_all_ranks = generators, of_all_ranks
        self._share_position(job)
        self._share_model(job)
        if self.rounds_done:
            saved, states = job.share_value(peer and [kept.state(), pack(of_all_ranks.states)])
            job.together(lambda: None if peer else kept.restore(saved))
            if job.rank < len(states := unpack(states)):
                generators.load_state_dict(states[job.rank])

    def sync(self) -> dict[int, Verdict]:
        job, peer = self._job, self._peer
        if job is None:
            raise RunError("This peer has been closed. Call sync() within its `with` block.")
        states = job.gather(pack(self._generators.state_dict()))
        self._of_all_ranks.states = [unpack(state) for state in states]
        verdicts = job.together(lambda: peer.sync() if peer else {})
        shared = unpack(job.share_value(pack({n: asdict(v) for n, v in verdicts.items()})))
        self._share_model(job)
        self._share_position(job)
        return {node: Verdict(**fields) for node, fields in shared.items()}

    def make_private(self, optimizer: Any, loader: Any, epochs: int) -> tuple[Any, Any]:
        raise InputError("Private training needs a site of one process. Start it without torchrun.")

    def _share_position(self, job: Job) -> None:
        peer = self._peer
        self.id, neighbours, self.round, self.rounds_done = job.share_value(
            peer and [peer.id, peer.neighbours, peer.round, peer.rounds_done]
        )
        self.neighbours = tuple(neighbours)

    def _share_model(self, job: Job) -> None:
        schema = self._schema
        if self._peer:
            job.share(self._peer.state.vector)
            job.share(self._peer.state.extras)
        else:
            vector = job.share(blank(schema.size, schema.dtype, CPU))
            extras = job.share(blank(schema.extra_bytes, torch.uint8, CPU))
            schema.load(self._model, vector, extras)

    def close(self, finished: bool = True) -> None:
        job, self._job, peer = self._job, None, self._peer
        with ExitStack() as closing:
            if peer:
                closing.callback(peer.close, finished)
            if job:
                closing.callback(job.close)
            if job and finished and self._closes:
                job.together(lambda: peer.run_closing_rounds() if peer else None)
                self._share_model(job)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        self.close(finished=error is None)
