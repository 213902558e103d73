"""The peer of a user's script, which works on the user's own model and holds their folder."""

import os
import shutil
import sys
from contextlib import ExitStack, suppress
from typing import Any

import torch

from peerward.core.errors import PREFIX, InputError, RunError, listed
from peerward.defences.base import Verdict
from peerward.net.messages import Collected
from peerward.peer import Peer, PeerSpec
from peerward.privacy.script import PrivateLoop
from peerward.runs.store import Store
from peerward.runs.stored import PRETRAINED

# `join` waits this long for the neighbours, so that a difference is named before any training.
# If they start later, it is named by the first `sync`.
_FIRST_CONTACT = 15.0


class ScriptPeer(Peer):
    """`held` is let go of when the peer closes: the folder's lock, and the metrics server."""

    def __init__(
        self,
        held: ExitStack,
        tokenizer: Any,
        spec: PeerSpec,
        store: Store,
        saved: dict[str, Any] | None,
    ) -> None:
        super().__init__(spec, store, saved)
        self._held, self._tokenizer = held, tokenizer
        self._frozen = [n for n, p in spec.model.named_parameters() if not p.requires_grad]
        self.private_loop: PrivateLoop | None = None
        # A finished script that is run again must not wait for neighbours to close with.
        closed = saved and saved["node"].get("closing", 0) >= max(1, spec.closing_rounds)
        self._closed_after = self.rounds_done if closed else 0
        if saved:
            self.schema.load(spec.model, self.state.vector, self.state.extras)

    def record_start(self) -> None:
        """No first checkpoint is made. A script that was refused for its first model must not get
        that model back when it is corrected and started again."""
        self.store.flush()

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
                "Every site must start from the same model."
            )

    def _note_isolation(self, collected: Collected) -> None:
        if self._holds_to_agreement():
            self._require_agreement(everyone=False)
        super()._note_isolation(collected)

    def _is_behind(self, frontier: int) -> bool:
        """Neighbours that are past round 1 without this node have left its first model behind."""
        return frontier > 1 if self._holds_to_agreement() else super()._is_behind(frontier)

    def sync(self) -> dict[int, Verdict]:
        parameters = dict(self.spec.model.named_parameters())
        if thawed := [n for n in self._frozen if n in parameters and parameters[n].requires_grad]:
            raise InputError(
                f"{listed(thawed, 3)} was frozen at join and trains now, so it would neither be "
                "shared nor checkpointed. Call join with it unfrozen, and freeze it afterwards."
            )
        if self.private_loop and not self._closed:
            self.private_loop.account_for_round(self.state.vector)
        return super().sync()

    def make_private(self, optimizer: Any, loader: Any, epochs: int) -> tuple[Any, Any]:
        if self.private_loop is None:
            raise InputError("make_private needs 'privacy: {epsilon, delta}' in the site's keys.")
        return self.private_loop.start(optimizer, loader, epochs)

    def run_closing_rounds(self) -> None:
        """Training since the last `sync` gets a round of its own first, so that it is not lost."""
        if not self.spec.closing_rounds or self._closed_after == self.rounds_done:
            return
        if not torch.equal(self.schema.read(self.spec.model).vector, self.state.vector):
            self.sync()
        self._closed_after = self.rounds_done
        with torch.inference_mode(False):
            while self.closing_done < self.spec.closing_rounds:
                self.begin_closing_round()
                for _ in self.steps():
                    pass
            self.schema.load(self.spec.model, self.state.vector, self.state.extras)
        torch.clear_autocast_cache()

    def close(self, finished: bool = True) -> None:
        if self._closed:
            return
        with self._held:
            try:
                if self.private_loop:
                    self.private_loop.record()
                if finished:
                    self.run_closing_rounds()
            except BaseException:
                super().close(finished=False)
                raise
            fails = finished and self.isolation
            super().close(finished)
        if fails:
            raise RunError(f"Node {self.id} {fails}. Its model is in {self.store.folder}.")

    def close_at_exit(self) -> None:
        """The interpreter sets `sys.last_value` when a script ends with an exception."""
        try:
            self.close(finished=not hasattr(sys, "last_value"))
        except RunError as error:
            sys.stdout.flush()
            print(f"{PREFIX}{error}", file=sys.stderr, flush=True)
            os._exit(1)  # An exception at exit would leave the status at 0.

    def _save_model(self, finished: bool) -> None:
        """After a failure it saves the last finished round, and leaves the model as it is."""
        model = self.spec.model
        if finished:
            self._write_model()
        elif self.round:
            # The user's own error must not be hidden by one that follows from it.
            with suppress(Exception):
                now = self.schema.read(model)
                self.schema.load(model, self._start.vector, self._start.extras)
                try:
                    self._write_model()
                finally:
                    self.schema.load(model, now.vector, now.extras)

    def _write_model(self) -> None:
        model: Any = self.spec.model
        if not hasattr(model, "save_pretrained"):
            self.store.save_model(model)
            return
        # In its own format, a LoRA model is only its adapters.
        whole, partial = (self.store.folder / (PRETRAINED + end) for end in ("", ".partial"))
        model.save_pretrained(partial)
        if self._tokenizer is not None:
            self._tokenizer.save_pretrained(partial)
        shutil.rmtree(whole, ignore_errors=True)
        partial.rename(whole)
