"""A callback that makes a Lightning `Trainer` a peer."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from torch import Tensor, nn

from peerward.core.errors import InputError
from peerward.core.randomness import generators_in, global_generators
from peerward.integrations.base import BaseCallback
from peerward.integrations.figures import round_figures
from peerward.integrations.lightning_resume import TrainerPlace
from peerward.integrations.snapshot import Snapshot
from peerward.joining.audit_batches import read_batches
from peerward.joining.join import join
from peerward.joining.settings import Settings, read_settings
from peerward.joining.wrappers import refusal
from peerward.net.rendezvous import Ranks
from peerward.runs.record import node_folder
from peerward.runs.stored import CHECKPOINT
from peerward.study.status import reportable

# Lightning comes as two packages, and each takes only callbacks of its own class.
_PACKAGES = {"lightning": "lightning.pytorch", "pytorch_lightning": "pytorch_lightning"}
_BASES: list[Any] = [import_module(m).Callback for top, m in _PACKAGES.items() if find_spec(top)]
_SHARDED = {"FSDP": "FSDP", "ModelParallel": "FSDP", "DeepSpeed": "DeepSpeed"}
_BATCH_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
_ROUNDS = "peerward_rounds"


class LightningCallback(BaseCallback, *_BASES):  # type: ignore[misc]
    """Syncs after each epoch's last batch, or after every `every` steps, and before validation.

    `audit` defaults to the Trainer's own training data, and `loss` to the module's `training_step`.
    The other arguments are those of `peerward.join`. `verdicts` holds those of the latest round.

    Each validation's metrics are reported to the other sites, and training ends when they stop
    early.
    """

    _settings: Settings
    _place: TrainerPlace
    _snapshot: Snapshot | None = None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage != "fit":
            return
        for mark, name in _SHARDED.items():
            if any(mark in kind.__name__ for kind in type(trainer.strategy).__mro__):
                raise refusal(name)
        self._settings = read_settings(self._site, ranked=Ranks.find() is not None)
        if self._settings.privacy:
            raise InputError(
                "Lightning makes its own loop, so it cannot train under 'privacy'. Write the loop "
                "yourself, with peerward.join and peer.make_private."
            )

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint[_ROUNDS] = self.peer.rounds_done if self.peer else 0

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        """The last round says where the Trainer is. By its own checkpoint it might take itself for
        finished, and leave the other sites to close without it."""
        if trainer.state.fn == "fit" and checkpoint.get(_ROUNDS):
            home = node_folder(self._settings.out, self._settings.id or 0)
            if (home / CHECKPOINT).exists():
                checkpoint.pop("loops", None)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._place = TrainerPlace(trainer)
        schedulers = [each.scheduler for each in trainer.lr_scheduler_configs]
        parts = [*trainer.optimizers, *schedulers, trainer.precision_plugin]
        generators = generators_in(trainer.train_dataloader)
        self.peer = join(
            trainer.model,
            self._site,
            audit=_training_batches(trainer) if self._audit is None else self._audit,
            loss=self._loss or self._own_loss(pl_module),
            logits=self._logits,
            keep=[self._place, *parts, *generators],
            local=self._local,
        )
        if self._place.step is not None:
            generators = [*global_generators(pl_module.device), *generators]
            self._snapshot = Snapshot(pl_module, parts, generators)

    def _own_loss(self, module: Any) -> Callable[[nn.Module, Any], Tensor] | None:
        if module.automatic_optimization:
            takes_index = len(inspect.signature(module.training_step).parameters) > 1
            return partial(_training_loss, [0] * takes_index)
        if self._settings.rule.audits == "none":
            return None
        raise InputError(
            "This module's training_step runs its own optimisers, so it cannot serve for audits. "
            "Give LightningCallback loss=, a function loss(model, batch) that returns a scalar."
        )

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        assert self.peer is not None
        if self._snapshot:
            self._snapshot.restore()
            self._snapshot = None
            self._place.go_there()
            if _is_last_step(trainer):
                self.peer.require_same_run()
        elif self._is_due(trainer):
            self._place.note()
            self.verdicts = self.peer.sync()
            figures = round_figures(self.peer, self.verdicts)
            for logger in trainer.loggers if figures else ():
                logger.log_metrics(figures, trainer.global_step)
        trainer.should_stop |= self.peer.should_stop

    def _is_due(self, trainer: Any) -> bool:
        last = self._place.step or 0
        if trainer.global_step == last:
            return False
        if _is_last_step(trainer):
            return True
        if self._every:
            return bool(trainer.global_step // self._every > last // self._every)
        return _ends_epoch(trainer)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if self.peer and not trainer.sanity_checking:
            self.peer.report(**reportable(trainer.callback_metrics))

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        """The site's own EarlyStopping may have ended training between two rounds."""
        if self.peer and trainer.global_step > (self._place.step or 0):
            self._place.note()
            self.verdicts = self.peer.sync()
        self._close(finished=True)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._close(finished=False)

    def _close(self, finished: bool) -> None:
        peer, self.peer, self._snapshot = self.peer, None, None
        if peer:
            peer.close(finished)


def _ends_epoch(trainer: Any) -> bool:
    done = trainer.fit_loop.epoch_loop.batch_progress.current.ready
    return bool(trainer.is_last_batch or done >= trainer.num_training_batches)


def _is_last_step(trainer: Any) -> bool:
    is_last_epoch = 0 <= trainer.max_epochs <= trainer.current_epoch + 1
    return 0 <= trainer.max_steps <= trainer.global_step or (is_last_epoch and _ends_epoch(trainer))


def _training_batches(trainer: Any) -> Any:
    """As `training_step` gets them. The loader itself serves where no hook changes a batch, since
    its data set may name the classes."""
    loader, module = trainer.train_dataloader, trainer.lightning_module
    is_combined = isinstance(loader, Mapping | list | tuple)
    if is_combined:
        loader = _each_of(trainer.fit_loop._combined_loader)
    owners = [type(each) for each in (module, trainer.datamodule) if each is not None]
    hooks = (getattr(owner, name) for owner in owners for name in _BATCH_HOOKS)
    has_hook = any(not hook.__qualname__.startswith("DataHooks.") for hook in hooks)
    if not (has_hook or trainer.precision in ("16-true", "bf16-true", "64-true")):
        return loader
    batches = map(trainer.precision_plugin.convert_input, read_batches(loader, module.device))
    return [trainer.strategy.batch_to_device(module._on_before_batch_transfer(b)) for b in batches]


def _each_of(combined: Any) -> Any:
    """The batches of several loaders, from an iterator apart from the one that trains."""
    return (batch for batch, _, _ in type(combined)(combined.iterables, combined._mode))


def _training_loss(index: list[int], model: Any, batch: Any) -> Tensor:
    """`model` is a copy, which has no Trainer to log to."""
    model.log = model.log_dict = lambda *_, **__: None
    result = model.training_step(batch, *index)
    return result["loss"] if isinstance(result, Mapping) else result
