"""The peer of a user's script, which works on the user's own model and holds their folder."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from peerward.core.errors import InputError, RunError, Unfinished, listed
from peerward.core.events import Scored, Warned
from peerward.core.files import remove
from peerward.core.log import logger
from peerward.core.verdict import Verdict
from peerward.joining.script_hook import ScriptHook, holds_to_first_model, require_agreement
from peerward.peer.node import Node
from peerward.peer.public import Peer
from peerward.peer.study import Study
from peerward.privacy.models import refuse_own_engine
from peerward.privacy.script import PrivateLoop
from peerward.runs import script_model
from peerward.runs.stored import UNFINISHED
from peerward.study.names import with_names

# `join` waits this long for the neighbours, so that a difference is named before any training.
# If they start later, it is named by the first `sync`.
_FIRST_CONTACT = 15.0


@dataclass(frozen=True, eq=False)
class ScriptParts:
    """What a script's peer has beside its node. `resources` are released when it closes, such as
    the folder's lock. `mark_folder` records the script's defence there. `had_closed` is whether
    its checkpoint was made after the last closing round that it may have."""

    module: nn.Module
    tokenizer: Any
    hook: ScriptHook
    resources: ExitStack
    mark_folder: Callable[[], None]
    had_closed: bool


class ScriptPeer(Peer):
    """The peer of a script that runs as one process."""

    def __init__(self, node: Node, parts: ScriptParts) -> None:
        self.node = node
        self.hook = parts.hook
        self.private_loop: PrivateLoop | None = None
        self._parts = parts
        self._model = parts.hook.model
        self._models = node.spec.models
        self._store = node.store
        self._has_synced = False
        self._is_exportable = bool(self.rounds_done) and script_model.follows_checkpoints(
            node.store.folder
        )
        self._is_closed = False
        self._failure: str | None = None
        self._has_concluded = False
        personal = node.spec.models.personal.state_dict() if node.should_stop else {}
        self._personal = {name: tensor.clone() for name, tensor in personal.items()}
        # A finished script that is run again must not wait for neighbours to close with.
        self._closed_after = self.rounds_done if parts.had_closed else 0

    @property
    def id(self) -> int:
        return self.node.id

    @property
    def neighbours(self) -> tuple[int, ...]:
        return self.node.neighbours

    @property
    def round(self) -> int:
        return self.node.finished.round

    @property
    def rounds_done(self) -> int:
        return self.node.memory.counter.rounds_done

    @property
    def _study(self) -> Study:
        assert self.node.study is not None
        return self.node.study

    def report(self, /, **scores: float) -> None:
        of_round = self._study.report(scores, self.node.finished)
        self._store.note(Scored(None, None, None, 0, of_round))
        self._store.flush()

    @property
    def scores(self) -> dict[int, dict[str, float]]:
        return self._study.site.all_scores()

    @property
    def names(self) -> dict[int, str]:
        return self._study.site.names

    @property
    def should_stop(self) -> bool:
        return self.node.should_stop

    def meet_neighbours(self) -> None:
        self.node.resend()
        if holds_to_first_model(self.node):
            network = self.node.spec.network
            seconds = min(_FIRST_CONTACT, network.patience, network.startup)
            self.node.transport.await_neighbours(seconds)  # type: ignore[attr-defined]
            require_agreement(self.node, everyone=True)

    def sync(self) -> dict[int, Verdict]:
        if self._is_closed:
            raise RunError("This peer has been closed. Call sync() within its `with` block.")
        node = self.node
        if self._study.stop and self._study.stop.is_restored:
            # A script that is run again may train once more before it asks `should_stop`.
            self._model.reset_to(node.state)
            node.spec.models.personal.load_state_dict(self._personal)
            return {}
        with self._in_round():
            self._before_round()
            # Neighbours that are past round 1 without this node have left its first model behind.
            node.begin_round(allowed_lag=0 if holds_to_first_model(node) else 1)
            trained = self._models.read(self._parts.module)
            self._models.in_source = trained.vector
            node.take_update(trained)
            verdicts = self._exchange()
        # The neighbours' next states can then arrive while this node trains.
        node.transport.open(node.next_message)
        self.hook.first_kept = {}
        return verdicts

    @contextmanager
    def _in_round(self) -> Iterator[None]:
        with self.node.needs.explaining(), self._model.auditing(), torch.inference_mode(False):
            try:
                yield
            finally:
                self._models.release()

    def _before_round(self) -> None:
        # The last round's states are let go of only once they have been written.
        self._store.await_checkpoint()
        self._model.layout.require_unchanged()
        if self.private_loop:
            self.private_loop.account_for_round(self.node.state)
        elif self.node.rule.audits != "none":
            refuse_own_engine(self._parts.module)
        if not self._has_synced:
            self._parts.mark_folder()
            if changes := self.hook.resumption.changes:
                self._store.note(Warned(f"goes on with a change of {listed(changes)}"))
            if not self.rounds_done:
                # Here it holds fewer states than at any later time.
                self._save_for_export()
        self._has_synced = True
        self.hook.was_undone = False

    def _exchange(self) -> dict[int, Verdict]:
        self.node.send()
        verdicts = self.node.receive_and_mix()
        # This comes before the checkpoint, which must hold the optimiser as it is afterwards.
        self._model.move_to(self.node.state)
        self._models.release()
        self._save_for_export()
        self.node.finish_round()
        return verdicts

    def _save_for_export(self) -> None:
        """Once, or in every round where checkpoints cannot bring that model up to date."""
        if self._store.checkpoints and not self._is_exportable:
            with self._store.writing():
                self._is_exportable = script_model.save_unfinished(
                    self._store.folder, self._parts.module, self._parts.tokenizer, self.node.schema
                )

    def _has_trained(self) -> bool:
        now = self._models.read(self._parts.module)
        return not torch.equal(now.vector, self.node.state.vector)

    def make_private(self, optimizer: Any, loader: Any, epochs: int) -> tuple[Any, Any]:
        if self.private_loop is None:
            raise InputError("make_private needs 'privacy: {epsilon, delta}' in the site's keys.")
        return self.private_loop.start(optimizer, loader, epochs)

    def require_same_run(self) -> None:
        if self.rounds_done and not self._has_synced:
            self.hook.resumption.require_same_run(self.rounds_done, self._store.folder)

    def run_closing_rounds(self) -> None:
        """Training since the last `sync` gets a round of its own first, so that it is not lost."""
        node = self.node
        if self._has_concluded or not (node.spec.closing_rounds or self.should_stop):
            return
        if self._closed_after != self.rounds_done:
            self.require_same_run()
            self._model.layout.require_unchanged()
            if not self.should_stop and self._has_trained():
                self.sync()
            with self._in_round():
                node.return_to_best(self._model.move_to)
                self._model.move_to(node.state)
                while not node.has_closed:
                    self._models.in_source = node.state.vector
                    node.begin_closing_round()
                    self._exchange()
        self._has_concluded = True
        self._failure = node.conclude()

    def close(self, finished: bool = True) -> None:
        if self._is_closed:
            return
        with self._parts.resources:
            try:
                if self.private_loop:
                    self.private_loop.record()
                if finished:
                    self.require_same_run()
                    self.run_closing_rounds()
            except BaseException:
                self._end(finished=False)
                raise
            if finished and self.rounds_done and not self._has_synced:
                logger().info(
                    f"nothing is left to train: the model is that of the {self.rounds_done} rounds "
                    f"which {self._store.folder} already held. For a new run, set 'out' to another "
                    "folder"
                )
            isolation = finished and self.node.isolation
            self._end(finished)
        if failure := f"Node {self.id} {isolation}." if isolation else self._failure:
            text = with_names(failure, self.names)
            raise RunError(f"{text} Its model is in {self._store.folder}.")

    def close_at_exit(self) -> None:
        """The interpreter sets `sys.last_value` when a script ends with an exception."""
        try:
            self.close(finished=not hasattr(sys, "last_value"))
        except (InputError, RunError) as error:
            sys.stdout.flush()
            logger().error(str(error))
            # An exception at exit would leave the status at 0.
            os._exit(Unfinished.STATUS if isinstance(error, Unfinished) else 1)

    def _end(self, finished: bool) -> None:
        self._is_closed = True
        # A script that fails before it has trained leaves a finished run finished.
        is_untouched = self._store.had_finished and not self._has_synced
        try:
            # A checkpoint that ends later would remove the saved model.
            self._store.await_checkpoint()
            self._save_model(finished, is_untouched)
            self.node.record_end(finished or is_untouched)
        finally:
            self.node.leave()

    def _save_model(self, finished: bool, is_untouched: bool) -> None:
        """After a failure it saves the last finished round, and leaves the model as it is."""
        model, home, schema = self._parts.module, self._store.folder, self.node.schema
        # A run that had finished keeps its model, which may have been trained on after its last
        # round.
        is_saved = is_untouched and self.round and script_model.is_in(home)
        if finished:
            with self._store.writing():
                if not (is_saved and self._is_as_loaded()):
                    script_model.save(home, model, self._parts.tokenizer)
                remove(home / UNFINISHED)
        elif self.round and not is_saved:
            # The user's own error must not be hidden by one that follows from it.
            with suppress(Exception):
                self._model.layout.require_unchanged()
                now = self._models.read(model)
                schema.load(model, self.node.start.vector, self.node.start.extras)
                try:
                    script_model.save(home, model, self._parts.tokenizer)
                finally:
                    schema.load(model, now.vector, now.extras)

    def _is_as_loaded(self) -> bool:
        try:
            self._model.layout.require_unchanged()
        except InputError:
            return False
        return not self._has_trained()
