"""A job of several ranks as one site. Rank 0 is the peer, and the others get its results."""

from contextlib import ExitStack
from dataclasses import asdict
from typing import Any

from peerward.core.errors import InputError, RunError
from peerward.core.verdict import Verdict
from peerward.joining.job_model import JobModel
from peerward.joining.ranks import Job
from peerward.joining.script_peer import ScriptPeer
from peerward.peer.public import Peer
from peerward.runs.kept import Generators, pack, unpack


class RankGenerators:
    """Each rank draws its own random numbers. Rank 0 checkpoints the generators of them all, as
    the other ranks may have no disk in common with it."""

    def __init__(self) -> None:
        self.states: list[Any] = []

    def state_dict(self) -> list[Any]:
        return self.states

    def load_state_dict(self, states: list[Any]) -> None:
        self.states = states


class JobSite(Peer):
    """What `join` returns at every rank."""

    def __init__(
        self,
        job: Job,
        peer: ScriptPeer | None,
        model: JobModel,
        generators: Generators,
        of_all_ranks: RankGenerators,
        closes: bool,
    ) -> None:
        self._closes = closes
        self._job: Job | None = job
        self._peer, self._model = peer, model
        self._generators, self._of_all_ranks = generators, of_all_ranks
        self._watching = ExitStack()
        self._watching.enter_context(model.watching())
        self._share_position(job)
        model.share(peer, "loaded")
        if self.rounds_done:
            model.share_kept()
            states = unpack(job.share_value(peer and pack(of_all_ranks.states)))
            if job.rank < len(states):
                generators.load_state_dict(states[job.rank])

    @property
    def id(self) -> int:
        return self._id

    @property
    def neighbours(self) -> tuple[int, ...]:
        return self._neighbours

    @property
    def round(self) -> int:
        return self._round

    @property
    def rounds_done(self) -> int:
        return self._rounds_done

    def report(self, /, **scores: float) -> None:
        """Rank 0's scores are the site's."""
        if self._peer:
            self._peer.report(**scores)

    @property
    def scores(self) -> dict[int, dict[str, float]]:
        """At the other ranks, they are those of the last `sync`."""
        return self._peer.scores if self._peer else self._scores

    @property
    def names(self) -> dict[int, str]:
        return self._names

    @property
    def should_stop(self) -> bool:
        return self._should_stop

    def sync(self) -> dict[int, Verdict]:
        job, peer = self._job, self._peer
        if job is None:
            raise RunError("This peer has been closed. Call sync() within its `with` block.")
        states = job.gather(pack(self._generators.state_dict()))
        self._of_all_ranks.states = [unpack(state) for state in states]
        self._model.gather()
        verdicts = job.together(lambda: peer.sync() if peer else {})
        shared = unpack(job.share_value(pack({n: asdict(v) for n, v in verdicts.items()})))
        was_undone = job.share_value(peer and peer.hook.was_undone)
        self._model.share(peer, "undone" if was_undone else "mixed")
        if was_undone:
            self._model.share_kept()
        self._share_position(job)
        return {node: Verdict(**fields) for node, fields in shared.items()}

    def make_private(self, optimizer: Any, loader: Any, epochs: int) -> tuple[Any, Any]:
        raise InputError("Private training needs a site of one process. Start it without torchrun.")

    def require_same_run(self) -> None:
        if job := self._job:
            job.together(lambda: self._peer.require_same_run() if self._peer else None)

    def _share_position(self, job: Job) -> None:
        peer = self._peer
        self._id, neighbours, self._round, self._rounds_done = job.share_value(
            peer and [peer.id, peer.neighbours, peer.round, peer.rounds_done]
        )
        self._neighbours = tuple(neighbours)
        self._should_stop, scores, names = job.share_value(
            peer and [peer.should_stop, list(peer.scores.items()), list(peer.names.items())]
        )
        self._names: dict[int, str] = dict(names)
        self._scores: dict[int, dict[str, float]] = dict(scores)

    def close(self, finished: bool = True) -> None:
        job, self._job, peer = self._job, None, self._peer
        with self._watching as closing:
            if peer:
                closing.callback(peer.close, finished)
            if job:
                closing.callback(job.close)
            if job and finished:
                self._model.gather()
            if job and finished and (self._closes or self.should_stop):
                job.together(lambda: peer.run_closing_rounds() if peer else None)
                self._model.share(peer, "mixed")
                if self.should_stop and self._model.has_local_tensors:
                    self._model.share_kept()
