"""A callback that makes a Hugging Face `Trainer` a peer."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch.utils.data import DataLoader
from transformers import TrainerCallback
from transformers.trainer_callback import CallbackHandler, PrinterCallback, ProgressCallback

from peerward.core.errors import InputError
from peerward.core.log import logger
from peerward.core.machine import CPU
from peerward.core.state import Schema
from peerward.integrations.base import BaseCallback
from peerward.integrations.figures import round_figures
from peerward.integrations.trainer_resume import Replay, steps_an_epoch
from peerward.joining.join import join
from peerward.joining.settings import read_settings
from peerward.joining.wrappers import refusal, require_one_site
from peerward.net.rendezvous import Ranks
from peerward.peer.public import Peer
from peerward.study.status import reportable
from peerward.tasks.instructions.dialogues import IGNORED

_TIMINGS = ("_runtime", "_per_second", "_time")
_PRINTERS = (PrinterCallback, ProgressCallback)
# The Trainer gives these to every callback.
_PARTS = (
    "model",
    "processing_class",
    "optimizer",
    "lr_scheduler",
    "train_dataloader",
    "eval_dataloader",
)


class PeerCallback(BaseCallback, TrainerCallback):
    """Syncs after every epoch, or after every `every` steps, and once more when training ends.

    `audit` defaults to the Trainer's own training data, and `loss` to the model's own. The other
    arguments are those of `peerward.join`. `verdicts` holds those of the latest round.

    Each evaluation is reported to the other sites, and training ends when they stop early.
    """

    _progress: "_Progress"
    _handler: CallbackHandler | None = None
    _replay: Replay | None = None
    # This is the step of the last round from before this start.
    _began_at = 0
    _is_resumed = False

    def on_init_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if args.deepspeed:
            raise refusal("DeepSpeed")
        if args.fsdp:
            raise refusal("FSDP")

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self.on_init_end(args, state, control)
        self._handler = _calling_handler()
        settings = read_settings(self._site, ranked=Ranks.find() is not None)
        if args.world_size > 1:
            require_one_site(settings.id)
        if settings.privacy:
            raise InputError(
                "The Trainer makes its own optimiser and loader, so it cannot train under "
                "'privacy'. Write the loop yourself, with peerward.join and peer.make_private."
            )
        if args.load_best_model_at_end and (
            settings.closing_rounds or settings.study.early_stopping
        ):
            logger().warning(
                "warning: load_best_model_at_end picks this site's own best model, and the sites "
                "then close on one model, which takes its place. For the best round of all sites, "
                "set early_stopping instead."
            )
        if self.peer:
            # An earlier `train()` ended in an exception, of which a callback is not told.
            self.peer.close(finished=False)
        model, optimizer, loader = parts["model"], parts["optimizer"], parts["train_dataloader"]
        resumed_at, schema = state.global_step, Schema(model)
        resumed = schema.read(model, CPU) if resumed_at else None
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
            local=self._local,
            tokenizer=_tokenizer(parts.get("processing_class")),
        )
        if resumed and self._progress.step < resumed_at:
            # The Trainer's own checkpoint is newer than the last round, so it is the one to keep.
            schema.load(model, resumed.vector, resumed.extras)
        step, self._replay = self._progress.step, None
        if step >= state.max_steps:
            with ExitStack() as on_failure:
                on_failure.callback(self.peer.close, finished=False)
                self.peer.require_same_run()
                on_failure.pop_all()
        self._began_at, self._is_resumed = step, step > resumed_at
        if self._is_resumed:
            self._replay = Replay(step, model, self._progress.parts, args, state)

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        """After a restart the Trainer counts epochs from its own checkpoint, and shuffles by
        that."""
        if not self._is_resumed:
            return
        loader, epoch = parts["train_dataloader"], self._progress.epochs
        loader.skip_batches = 0
        if self._replay:
            epoch = self._replay.begin_epoch(args, state, loader) or 0
        elif length := steps_an_epoch(args, loader):
            epoch = state.global_step // length
        if hasattr(loader, "set_epoch"):
            loader.set_epoch = lambda _: type(loader).set_epoch(loader, epoch)

    def on_step_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if self._is_resumed and (length := steps_an_epoch(args, parts["train_dataloader"])):
            state.epoch = state.global_step / length
        if self._replay:
            self._replay = None if self._replay.end_step(state, control) else self._replay
        elif self._every and (state.global_step % self._every == 0 or control.should_training_stop):
            self._sync(args, state, control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._replay:
            control.should_log = control.should_evaluate = control.should_save = False
            return
        self._progress.epochs += state.global_step > self._began_at
        if not self._every:
            self._sync(args, state, control)

    def on_evaluate(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        """The Trainer's timings are no scores."""
        scores = {
            name.removeprefix("eval_"): value
            for name, value in (parts.get("metrics") or {}).items()
            if name.startswith("eval_") and not name.endswith(_TIMINGS)
            if isinstance(value, int | float)
        }
        if self.peer and not self._replay:
            self.peer.report(**reportable(scores))

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not args.load_best_model_at_end:
            self._sync(args, state, control)
        peer, self.peer = self.peer, None
        if peer:
            peer.close()

    def _sync(self, args: Any, state: Any, control: Any) -> None:
        if self.peer and state.global_step > self._progress.step:
            self._progress.step = state.global_step
            self.verdicts = self.peer.sync()
            self._log(args, state, control, self.peer)
            control.should_training_stop |= self.peer.should_stop

    def _log(self, args: Any, state: Any, control: Any, peer: Peer) -> None:
        """Gives the verdicts and all sites' scores to the loggers that `report_to` names, and to
        the user's own. The progress bar's callback would print them after every round."""
        figures = round_figures(peer, self.verdicts)
        handler = self._handler
        for callback in handler.callbacks if handler and figures else ():
            if not isinstance(callback, _PRINTERS) and "Notebook" not in type(callback).__name__:
                parts = {key: getattr(handler, key, None) for key in _PARTS}
                callback.on_log(args, state, control, logs=dict(figures), **parts)


class _Progress:
    """The Trainer's place at the last round, with its optimiser, scheduler and loss scaler."""

    def __init__(self, resumed_at: int = 0, *parts: Any) -> None:
        self.step = self.epochs = 0
        self._resumed_at, self.parts = resumed_at, [part for part in parts if part is not None]

    def state_dict(self) -> dict[str, Any]:
        states = [part.state_dict() for part in self.parts]
        return {"step": self.step, "epochs": self.epochs, "parts": states}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step, self.epochs = state["step"], state["epochs"]
        if self.step > self._resumed_at:
            for part, own in zip(self.parts, state["parts"], strict=True):
                part.load_state_dict(own)


def _calling_handler() -> CallbackHandler | None:
    """A callback is told neither of its Trainer nor of the other callbacks, but their handler is
    what calls it."""
    frame = inspect.currentframe()
    while frame and not isinstance(frame.f_locals.get("self"), CallbackHandler):
        frame = frame.f_back
    return frame.f_locals["self"] if frame else None


def _tokenizer(processor: Any) -> Any:
    return processor if hasattr(processor, "all_special_ids") else None


def _training_batches(loader: Any, size: int) -> DataLoader[Any]:
    """A loader apart from the Trainer's, which counts its passes and, in a job of several ranks,
    would wait for the others."""
    dataset = loader.dataset
    if type(dataset).__name__ == "IterableDatasetShard":
        dataset = dataset.dataset
    return DataLoader(dataset, size, collate_fn=partial(_labelled, loader.collate_fn))


def _labelled(collate: Callable[[Any], Any], rows: Any) -> Any:
    """A batch of TRL's `DPOTrainer` has the chosen answers and then the rejected ones, and no
    labels. Models are audited by their loss on the chosen."""
    batch = collate(rows)
    if not isinstance(batch, Mapping) or "labels" in batch or "completion_mask" not in batch:
        return batch
    ids, mask, is_answer = (
        batch[key][: len(rows)] for key in ("input_ids", "attention_mask", "completion_mask")
    )
    labels = ids.masked_fill(is_answer == 0, IGNORED)
    return {"input_ids": ids, "attention_mask": mask, "labels": labels}
