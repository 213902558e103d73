"""A callback that makes a Hugging Face `Trainer` a peer."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import TrainerCallback

from peerward.core.errors import InputError
from peerward.core.state import Schema
from peerward.defences.base import Verdict
from peerward.joining.join import join
from peerward.joining.settings import SiteArgument, read_settings
from peerward.joining.wrappers import refusal, require_one_site
from peerward.peer import Peer


class PeerCallback(TrainerCallback):
    """Syncs after every epoch, or after every `every` steps, and once more when training ends.

    `audit` defaults to the Trainer's own training data, and `loss` to the model's own. The other
    arguments are those of `peerward.join`. `verdicts` holds those of the latest round.
    """

    def __init__(
        self,
        site: SiteArgument = None,
        *,
        every: int | None = None,
        audit: Any = None,
        loss: Callable[[nn.Module, Any], Tensor] | None = None,
        logits: Callable[[nn.Module, Any], Any] | None = None,
    ) -> None:
        if every is not None and (not isinstance(every, int) or every < 1):
            raise InputError(f"every is {every!r}. Give a number of steps, or leave it out.")
        self._site, self._every = site, every
        self._audit, self._loss, self._logits = audit, loss, logits
        self._progress = _Progress()
        self._undo: Callable[[], None] | None = None
        self.peer: Peer | None = None
        self.verdicts: dict[int, Verdict] = {}

    def on_init_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if args.deepspeed:
            raise refusal("DeepSpeed")
        if args.fsdp:
            raise refusal("FSDP")

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self.on_init_end(args, state, control)
        if args.world_size > 1:
            require_one_site(read_settings(self._site, ranked=True).id)
        if self.peer:
            # An earlier `train()` ended in an exception, of which a callback is not told.
            self.peer.close(finished=False)
        model, optimizer, loader = parts["model"], parts["optimizer"], parts["train_dataloader"]
        resumed_at, schema = state.global_step, Schema(model)
        resumed = schema.read(model) if resumed_at else None
        self._progress = _Progress(
            resumed_at, optimizer, parts["lr_scheduler"], getattr(optimizer, "scaler", None)
        )
        own_data = _training_batches(loader, args.per_device_train_batch_size)
        self.peer = join(
            model,
            self._site,
            audit=own_data if self._audit is None else self._audit,
            loss=self._loss,
            logits=self._logits,
            keep=self._progress,
            tokenizer=_tokenizer(parts.get("processing_class")),
        )
        if resumed and self._progress.step < resumed_at:
            # The Trainer's own checkpoint is newer than the last round, so it is the one to keep.
            schema.load(model, resumed.vector, resumed.extras)
        state.global_step = max(resumed_at, self._progress.step)
        if state.global_step >= state.max_steps:
            # The Trainer takes one step before it sees that it has finished.
            final = schema.read(model)
            self._undo = lambda: schema.load(model, final.vector, final.extras)

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        """The Trainer counts epochs from 0 again after a restart, and shuffles by that count."""
        loader = parts["train_dataloader"]
        if self._progress.restored and hasattr(loader, "set_epoch"):
            epoch, set_epoch = self._progress.epochs, type(loader).set_epoch
            loader.set_epoch = lambda _: set_epoch(loader, epoch)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._every and (state.global_step % self._every == 0 or control.should_training_stop):
            self._sync(state)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._progress.epochs += 1
        if not self._every:
            self._sync(state)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not args.load_best_model_at_end:
            self._sync(state)
        if self.peer:
            self.peer.close()
        self.peer = self._undo = None

    def _sync(self, state: Any) -> None:
        if self._undo:
            self._undo()
        elif self.peer and state.global_step > self._progress.step:
            self._progress.step = state.global_step
            self.verdicts = self.peer.sync()


class _Progress:
    """The Trainer's place at the last round, with its optimiser, scheduler and loss scaler."""

    def __init__(self, resumed_at: int = 0, *parts: Any) -> None:
        self.step = self.epochs = 0
        self.restored = False
        self._resumed_at, self._parts = resumed_at, [part for part in parts if part is not None]
        # A defence that trains a copy of the model takes its learning rate from these.
        self.param_groups = parts[0].param_groups if parts else []

    def state_dict(self) -> dict[str, Any]:
        states = [part.state_dict() for part in self._parts]
        return {"step": self.step, "epochs": self.epochs, "parts": states}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step, self.epochs = state["step"], state["epochs"]
        self.restored = self.step > self._resumed_at
        if self.restored:
            for part, own in zip(self._parts, state["parts"], strict=True):
                part.load_state_dict(own)


def _tokenizer(processor: Any) -> Any:
    return processor if hasattr(processor, "all_special_ids") else None


def _training_batches(loader: Any, size: int) -> DataLoader[Any]:
    """A loader apart from the Trainer's, which counts its passes and, in a job of several ranks,
    would wait for the others."""
    dataset = loader.dataset
    if type(dataset).__name__ == "IterableDatasetShard":
        dataset = dataset.dataset
    return DataLoader(dataset, size, collate_fn=loader.collate_fn)
