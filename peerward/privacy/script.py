"""Private training in a user's own loop: the optimiser and the loader that it gets, and the checks
that the loop uses them as the accounting assumes."""

import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from peerward.core.attributes import parameters_of
from peerward.core.autocast import before_each_layer, ignore_autocast
from peerward.core.errors import InputError
from peerward.core.state import State, changed_since, sums_of_bits
from peerward.core.steps import watching_steps
from peerward.privacy import secure
from peerward.privacy.ledger import Ledger
from peerward.privacy.models import refuse_layers, refuse_own_engine
from peerward.privacy.options import PrivacyOptions
from peerward.privacy.rows import PrivateRows
from peerward.privacy.trial import Trial, row_gradients
from peerward.runs.store import Store
from peerward.tasks.working_models import WorkingModels

_FIX = "Train with what `optimizer, loader = peer.make_private(optimizer, loader, epochs)` returns."
_NOT_PRIVATE = f"The site has 'privacy', and the model was trained without it. {_FIX}"


def check_script(options: PrivacyOptions, model: nn.Module, audits: bool, is_job: bool) -> None:
    refuse_layers(model)
    if is_job:
        raise InputError("Private training needs a site of one process. Start it without torchrun.")
    if options.audit_data or options.audit_rows:
        raise InputError("A script's audit data is `audit=`. Set privacy.audit_is_public instead.")
    if audits and not options.audit_is_public:
        raise InputError(
            "Audits decide what is mixed and sent, and no noise protects them. Give audit= only "
            "data that is not private, and declare that with 'privacy.audit_is_public: true'."
        )


@dataclass
class _Epoch:
    """One pass over the loader. `waiting` has the sizes of its batches that no step has used."""

    waiting: deque[int]
    has_stepped: bool = False
    has_skipped: bool = False

    def require_no_skip(self) -> None:
        if self.has_stepped and self.has_skipped:
            raise InputError(
                "The loop has run the model on a private batch and taken no step for it, so one "
                "row could decide whether the model changes. Take one step for every batch. A row "
                "whose gradient is not finite is left out for you."
            )


class PrivateLoop:
    """`loss`, `audit` and the `batches` that were read from it are those of `join`."""

    def __init__(
        self,
        options: PrivacyOptions,
        models: WorkingModels,
        model: nn.Module,
        store: Store,
        loss: Callable[..., Any] | None,
        audit: Any,
        batches: Sequence[Any],
    ) -> None:
        self._options, self._models, self._model = options, models, model
        self._loss, self._audit, self._batches = loss, audit, batches
        self._ledger = Ledger(options, store)
        self._private: Any = None
        self._epoch = _Epoch(deque())
        # This counts the steps since the last round.
        self._steps = 0
        # These are the model's tensors as they were when it began its pass over the current batch.
        self._before_pass: dict[str, int] | None = None
        self._is_stepping = self._is_closed = False
        self._hooks = ExitStack()
        self._hooks.enter_context(watching_steps(self._refuse_other_step))

    def start(self, optimizer: Any, loader: Any, epochs: int) -> tuple[Any, DataLoader[Any]]:
        from opacus import GradSampleModule

        from peerward.privacy.optimizer import ScriptOptimizer

        warnings.filterwarnings("ignore", "Full backward hook is firing")
        rows = self._checked_rows(optimizer, loader, epochs)
        rate = min(1.0, loader.batch_size / rows.count)
        steps = round(1 / rate)
        self._ledger.plan(rate, steps * epochs)
        # The copies for audits are made now, so that they get none of the hooks.
        self._models.make_twins()
        self._hooks.callback(GradSampleModule(self._model).to_standard_module)
        # In half precision, one row would change how every other row's gradient is rounded.
        self._hooks.enter_context(ignore_autocast(self._model, self._models.device))
        self._hooks.enter_context(before_each_layer(self._model, self._note_pass))
        self._model.zero_grad()
        self._private = ScriptOptimizer(
            optimizer,
            self._step,
            noise_multiplier=self._ledger.noise,
            max_grad_norm=self._options.max_norm,
            expected_batch_size=min(rows.count, loader.batch_size),
        )
        return self._private, _Loader(self, rows, rate, steps, loader)

    def _checked_rows(self, optimizer: Any, loader: Any, epochs: int) -> PrivateRows:
        if self._private:
            raise InputError("make_private has been called already. Keep what it returned.")
        if not (isinstance(epochs, int) and epochs > 0):
            raise InputError("make_private needs the number of epochs of the whole run.")
        refuse_layers(self._model)
        held = {id(parameter) for parameter in parameters_of(optimizer) if parameter.requires_grad}
        if held != set(map(id, self._trained().values())):
            raise InputError(
                "make_private needs one optimiser that holds every trained parameter of the model, "
                "and no other."
            )
        rows = PrivateRows(loader)
        with self._models.auditing():
            if self._batches:
                rows.require_apart_from(self._audit, self._batches)
            Trial(self._model, rows, self._loss, self._models.device).require_sound()
        self._batches = []
        return rows

    def _trained(self) -> dict[str, Any]:
        return {name: p for name, p in self._model.named_parameters() if p.requires_grad}

    def _refuse_other_step(self, optimiser: Any) -> None:
        own = set(map(id, self._model.parameters()))
        if not self._is_stepping and not own.isdisjoint(map(id, parameters_of(optimiser))):
            if not self._private:
                refuse_own_engine(self._model)
            raise InputError(_NOT_PRIVATE)

    def _note_pass(self, module: nn.Module, _: object) -> None:
        if self._before_pass is None and module.training and torch.is_grad_enabled():
            self._before_pass = sums_of_bits(self._model)

    def may_begin_epoch(self, steps: int) -> bool:
        return self._ledger.can_afford(steps)

    def hand_out(self, batches: Iterator[tuple[int, Any]]) -> Iterator[Any]:
        """One epoch, from each batch with its number of rows."""
        epoch = _Epoch(deque())
        for size, batch in batches:
            self._epoch, self._before_pass = epoch, None
            unused = len(epoch.waiting)
            epoch.waiting.append(size)
            yield batch
            self._epoch = epoch
            if len(epoch.waiting) <= unused:
                continue
            if not size and self._model.training and torch.is_grad_enabled():
                # A model that stood still would show that no row was drawn.
                self._private.zero_grad()
                self._private.step()
            epoch.has_skipped |= self._before_pass is not None
            epoch.require_no_skip()

    def _step(self, take: Callable[[], Any]) -> Any:
        """`take` clips the rows' gradients, adds the noise and changes the model."""
        epoch, trained = self._epoch, self._trained()
        if self._is_closed or not epoch.waiting:
            raise InputError(
                "A private step needs a batch of its own from the loader, within the peer's "
                f"`with` block. {_FIX}"
            )
        epoch.has_stepped = True
        epoch.require_no_skip()
        # A loop may fetch batches ahead of its steps.
        found = (p.grad_sample for p in trained.values() if p.grad_sample is not None)
        size = next((len(each) for each in found if len(each) in epoch.waiting), epoch.waiting[-1])
        row_gradients(trained, size)
        if changed := changed_since(self._before_pass or {}, self._model):
            raise InputError(
                f"{changed[0]} has changed between the forward pass and the step, where no noise "
                "protects it. Let only the private optimiser change the model."
            )
        epoch.waiting.remove(size)
        self._ledger.count(1)
        self._steps, self._before_pass, self._is_stepping = self._steps + 1, None, True
        try:
            return take()
        finally:
            self._is_stepping = False

    def account_for_round(self, before: State) -> None:
        """Raises if the model has changed by other means than private steps, where that shows."""
        schema = self._models.schema
        now = self._models.read(self._model)
        if not self._steps and not torch.equal(now.vector, before.vector):
            raise InputError(_NOT_PRIVATE)
        moved = [
            e for e in schema.buffers if not torch.equal(now.vector[e.span], before.vector[e.span])
        ]
        moved += [
            e for e in schema.others if not torch.equal(now.extras[e.span], before.extras[e.span])
        ]
        if moved:
            raise InputError(
                f"Training changed the buffer {moved[0].name}, which no noise protects. Keep what "
                "counts or averages the data outside the model."
            )
        if self._ledger.epsilon() > self._options.epsilon:
            raise InputError("Passes over the loader have overlapped and gone past the budget.")
        self.record()
        self._steps = 0

    def record(self) -> None:
        if self._steps:
            self._ledger.save()

    def close(self) -> None:
        self._is_closed = True
        self._hooks.close()


class _Sampler:
    """Gives no batch in an epoch that the budget cannot pay for. `sizes` gets each batch's size."""

    def __init__(self, loop: PrivateLoop, rows: int, rate: float, steps: int) -> None:
        self._loop, self._rows, self._rate, self._steps = loop, rows, rate, steps
        self.sizes: deque[int] = deque()

    def __len__(self) -> int:
        return self._steps

    def __iter__(self) -> Iterator[list[int]]:
        return self._draw(self.sizes)

    def _draw(self, sizes: deque[int]) -> Iterator[list[int]]:
        for _ in range(self._steps if self._loop.may_begin_epoch(self._steps) else 0):
            rows = secure.poisson_sample(self._rows, self._rate).tolist()
            sizes.append(len(rows))
            yield rows


class _Loader(DataLoader[Any]):
    """Tells the loop of each batch as the script takes it. Workers draw theirs well before that."""

    def __init__(
        self, loop: PrivateLoop, rows: PrivateRows, rate: float, steps: int, like: DataLoader[Any]
    ) -> None:
        self._loop, self._draws = loop, _Sampler(loop, rows.count, rate, steps)
        super().__init__(
            rows.dataset,
            batch_sampler=self._draws,
            collate_fn=rows.collate,
            num_workers=like.num_workers,
            pin_memory=like.pin_memory,
            worker_init_fn=like.worker_init_fn,
        )

    def __iter__(self) -> Any:
        sizes = self._draws.sizes = deque()
        return self._loop.hand_out((sizes.popleft(), batch) for batch in super().__iter__())
