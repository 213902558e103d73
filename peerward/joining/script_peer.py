"""The peer of a user's script, which works on the user's own model and holds their folder."""

import os
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

import torch

from peerward.core.errors import PREFIX, InputError, RunError, listed
from peerward.core.files import remove
from peerward.core.state import State
from peerward.defences.base import Verdict
from peerward.joining.live_model import LiveModel
from peerward.joining.resumption import Resumption
from peerward.net.messages import Collected
from peerward.peer import Peer, PeerSpec
from peerward.privacy.models import refuse_own_engine
from peerward.privacy.script import PrivateLoop
from peerward.runs import script_model
from peerward.runs.store import Store
from peerward.runs.stored import UNFINISHED
from peerward.tasks.batches import map_tensors

# `join` waits this long for the neighbours, so that a difference is named before any training.
# If they start later, it is named by the first `sync`.
_FIRST_CONTACT = 15.0


def say(text: str) -> None:
    print(f"{PREFIX}{text}", file=sys.stderr, flush=True)


@dataclass(frozen=True, eq=False)
class ScriptParts:
    """What a script's peer has beside its spec. `resources` are released when it closes, such as
    the folder's lock. `mark_folder` records the script's defence there."""

    model: LiveModel
    tokenizer: Any
    resumption: Resumption
    resources: ExitStack
    mark_folder: Callable[[], None]


class ScriptPeer(Peer):
    """A peer whose model a script trains. `was_undone` is whether its last round's training was."""

    def __init__(
        self, parts: ScriptParts, spec: PeerSpec, store: Store, saved: dict[str, Any] | None
    ) -> None:
        self._parts, self._model, self._resumption = parts, parts.model, parts.resumption
        earlier_script = saved and saved["node"]["script"]
        if earlier_script:
            self._resumption.require_same_meaning(earlier_script, store.folder)
        super().__init__(spec, store, saved)
        if earlier_script:
            self._resumption.compare(earlier_script)
        self.private_loop: PrivateLoop | None = None
        self.was_undone = self._has_synced = self._is_exportable = False
        # A finished script that is run again must not wait for neighbours to close with.
        closed = saved and saved["node"]["closing"] >= max(1, spec.closing_rounds)
        self._closed_after = self.rounds_done if closed else 0
        # The first round has no checkpoint to go back to.
        first = {} if saved else spec.kept.state()
        self._first_kept = map_tensors(lambda _, tensor: tensor.to("cpu", copy=True), first)
        if saved:
            self._model.reset_to(self.state)

    def record_start(self) -> None:
        """No first checkpoint is made. A script that was refused for its first model must not get
        that model back when it is corrected and started again."""
        self.store.flush()

    def snapshot(self, number: int, rounds_done: int) -> dict[str, Any]:
        snapshot = super().snapshot(number, rounds_done)
        snapshot["node"]["script"] = self._resumption.state_dict()
        return snapshot

    def meet_neighbours(self) -> None:
        self.resend()
        if self._holds_to_agreement():
            network = self.spec.network
            seconds = min(_FIRST_CONTACT, network.patience, network.startup)
            self.transport.await_neighbours(seconds)  # type: ignore[attr-defined]
            self._require_agreement(everyone=True)

    def _holds_to_agreement(self) -> bool:
        over_grpc = hasattr(self.transport, "agreement")
        return over_grpc and not self.round and self.expects_to_mix()

    def _require_agreement(self, everyone: bool) -> None:
        """Without `everyone`, neighbours that have not answered count as not agreeing."""
        agreement = self.transport.agreement  # type: ignore[attr-defined]
        differences = dict(agreement.differences)
        enough = len(differences) >= (len(self.neighbours) if everyone else 1)
        if enough and not agreement.agreed - differences.keys():
            raise InputError(
                f"No neighbour agrees with node {self.id}: {differences[min(differences)]}. "
                "Every site must start from the same model, in the same consortium."
            )

    def _note_isolation(self, collected: Collected) -> None:
        if self._holds_to_agreement():
            self._require_agreement(everyone=False)
        super()._note_isolation(collected)

    def _is_behind(self, frontier: int) -> bool:
        """Neighbours that are past round 1 without this node have left its first model behind."""
        return frontier > 1 if self._holds_to_agreement() else super()._is_behind(frontier)

    def sync(self) -> dict[int, Verdict]:
        if self._closed:
            return super().sync()
        self._model.require_unchanged()
        if self.private_loop:
            self.private_loop.account_for_round(self._state_in_model())
        elif self.rule.audits != "none":
            refuse_own_engine(self.spec.model)
        if not self._has_synced:
            self._parts.mark_folder()
            if changes := self._resumption.changes:
                self.store.note("warning", text=f"goes on with a change of {listed(changes)}")
        self._has_synced, self.was_undone = True, False
        with self._model.auditing():
            verdicts = super().sync()
        self._first_kept = {}
        return verdicts

    def _state_in_model(self) -> State:
        """What the model holds if it has not been trained since the last round."""
        vector = self._in_model.nearest(self.state.vector) if self._in_model else self.state.vector
        return State(vector, self.state.extras)

    def _has_trained(self) -> bool:
        return not torch.equal(
            self.schema.read(self.spec.model).vector, self._state_in_model().vector
        )

    def _undo_training(self, fault: str) -> None:
        self._model.undo_training(self.state)
        self.was_undone = True
        super()._undo_training(fault)

    def _last_kept(self) -> Mapping[str, Any]:
        return self._first_kept or super()._last_kept()

    def _load_model(self) -> None:
        """This comes before the checkpoint, which must hold the optimiser as it is afterwards."""
        self._model.move_to(self.state)
        if self.store.checkpoints and not self._is_exportable:
            home, tokenizer = self.store.folder, self._parts.tokenizer
            with self.store.writing():
                self._is_exportable = script_model.save_unfinished(
                    home, self.spec.model, tokenizer, self.schema
                )

    def make_private(self, optimizer: Any, loader: Any, epochs: int) -> tuple[Any, Any]:
        if self.private_loop is None:
            raise InputError("make_private needs 'privacy: {epsilon, delta}' in the site's keys.")
        return self.private_loop.start(optimizer, loader, epochs)

    def require_same_run(self) -> None:
        """Raises if the script has only loaded the model of a run that was set up otherwise."""
        if self.rounds_done and not self._has_synced:
            self._resumption.require_same_run(self.rounds_done, self.store.folder)

    def run_closing_rounds(self) -> None:
        """Training since the last `sync` gets a round of its own first, so that it is not lost."""
        if not self.spec.closing_rounds or self._closed_after == self.rounds_done:
            return
        self.require_same_run()
        self._model.require_unchanged()
        if self._has_trained():
            self.sync()
        self._closed_after = self.rounds_done
        with torch.inference_mode(False), self._model.auditing():
            while self.closing_done < self.spec.closing_rounds:
                self.begin_closing_round()
                for _ in self.steps(self._load_model):
                    pass

    def close(self, finished: bool = True) -> None:
        if self._closed:
            return
        with self._parts.resources:
            try:
                if self.private_loop:
                    self.private_loop.record()
                if finished:
                    self.require_same_run()
                    self.run_closing_rounds()
            except BaseException:
                super().close(finished=False)
                raise
            if finished and self.rounds_done and not self._has_synced:
                say(
                    f"nothing is left to train: the model is that of the {self.rounds_done} rounds "
                    f"which {self.store.folder} already held. For a new run, set 'out' to another "
                    "folder"
                )
            fails = finished and self.isolation
            super().close(finished)
        if fails:
            raise RunError(f"Node {self.id} {fails}. Its model is in {self.store.folder}.")

    def close_at_exit(self) -> None:
        """The interpreter sets `sys.last_value` when a script ends with an exception."""
        try:
            self.close(finished=not hasattr(sys, "last_value"))
        except (InputError, RunError) as error:
            sys.stdout.flush()
            say(str(error))
            os._exit(1)  # An exception at exit would leave the status at 0.

    def _save_model(self, finished: bool) -> None:
        """After a failure it saves the last finished round, and leaves the model as it is."""
        model, home = self.spec.model, self.store.folder
        # A run that had finished keeps its model, which may have been trained on after its last
        # round.
        is_saved = (
            self.store.had_finished
            and self.round
            and not self._has_synced
            and script_model.is_in(home)
        )
        if finished:
            with self.store.writing():
                if not (is_saved and self._is_as_loaded()):
                    script_model.save(home, model, self._parts.tokenizer)
                remove(home / UNFINISHED)
        elif self.round and not is_saved:
            # The user's own error must not be hidden by one that follows from it.
            with suppress(Exception):
                self._model.require_unchanged()
                now = self.schema.read(model)
                self.schema.load(model, self._start.vector, self._start.extras)
                try:
                    script_model.save(home, model, self._parts.tokenizer)
                finally:
                    self.schema.load(model, now.vector, now.extras)

    def _is_as_loaded(self) -> bool:
        try:
            self._model.require_unchanged()
        except InputError:
            return False
        return not self._has_trained()

    def _record_end(self, finished: bool) -> None:
        """A script that fails before it has trained leaves a finished run finished."""
        super()._record_end(finished or (self.store.had_finished and not self._has_synced))
