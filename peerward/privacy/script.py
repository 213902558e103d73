"""Private training in a user's own loop."""

import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset

from peerward.core.errors import InputError, users_code
from peerward.privacy import secure
from peerward.privacy.ledger import Ledger
from peerward.privacy.options import PrivacyOptions, refuse_statistics
from peerward.runs.store import Store
from peerward.tasks.working_models import WorkingModels

_FIX = "Train with what `optimizer, loader = peer.make_private(optimizer, loader, epochs)` returns."


def check_script(options: PrivacyOptions, model: nn.Module, audits: bool, is_job: bool) -> None:
    refuse_statistics(model)
    if is_job:
        raise InputError("Private training needs a site of one process. Start it without torchrun.")
    if options.audit_data or options.audit_rows:
        raise InputError("A script's audit data is `audit=`. Set privacy.audit_is_public instead.")
    if audits and not options.audit_is_public:
        raise InputError(
            "Audits decide what is mixed and sent, and no noise protects them. Give audit= only "
            "data that is not private, and declare that with 'privacy.audit_is_public: true'."
        )


class PrivateLoop:
    def __init__(
        self, options: PrivacyOptions, models: WorkingModels, model: nn.Module, store: Store
    ) -> None:
        self._options, self._models, self._model = options, models, model
        self._ledger = Ledger(options, store)
        self._has_started = False
        # These count steps since the last round, and batches drawn that no step has used.
        self._steps = self._drawn = 0

    def start(self, optimizer: Any, loader: Any, epochs: int) -> tuple[Any, DataLoader[Any]]:
        from opacus import GradSampleModule
        from opacus.data_loader import DPDataLoader

        from peerward.privacy.optimizer import SecureOptimizer

        self._check(optimizer, loader, epochs)
        rows = len(loader.dataset)
        rate = min(1.0, loader.batch_size / rows)
        steps = round(1 / rate)
        self._ledger.plan(rate, steps * epochs)
        # The copies for audits are made now, so that they get none of Opacus's hooks.
        state = self._models.schema.read(self._model).vector
        self._models.load(state), self._models.load_scratch(state)
        with users_code("Opacus cannot take this model", "See its ModuleValidator."):
            GradSampleModule(self._model).forbid_grad_accumulation()
        warnings.filterwarnings("ignore", "Full backward hook is firing")
        private = SecureOptimizer(
            optimizer,
            noise_multiplier=self._ledger.noise,
            max_grad_norm=self._options.max_norm,
            expected_batch_size=min(rows, loader.batch_size),
        )
        private.attach_step_hook(self._count_step)
        self._has_started = True
        # Opacus's own loader supplies a collate function that can make an empty batch.
        collate = DPDataLoader.from_data_loader(loader).collate_fn
        return private, DataLoader(
            loader.dataset,
            batch_sampler=_Batches(self, rows, rate, steps),
            collate_fn=collate,
            num_workers=loader.num_workers,
            pin_memory=loader.pin_memory,
            worker_init_fn=loader.worker_init_fn,
        )

    def _check(self, optimizer: Any, loader: Any, epochs: int) -> None:
        if self._has_started:
            raise InputError("make_private has been called already. Keep what it returned.")
        sized = isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)
        if not sized or not loader.batch_size or not (isinstance(epochs, int) and epochs > 0):
            raise InputError(
                "make_private needs a DataLoader with a batch_size over a Dataset with a length, "
                "and the number of epochs of the whole run."
            )
        held = {id(p) for group in optimizer.param_groups for p in group["params"]}
        if any(p.requires_grad and id(p) not in held for p in self._model.parameters()):
            raise InputError("make_private needs one optimiser that holds every trained parameter.")

    def may_begin_epoch(self, steps: int) -> bool:
        return self._ledger.can_afford(steps)

    def note_batch(self) -> None:
        self._drawn += 1

    def _count_step(self, _: object) -> None:
        """This runs before the step changes the model."""
        if self._drawn < 1:
            raise InputError(f"A private step needs a batch of its own from the loader. {_FIX}")
        self._drawn, self._steps = self._drawn - 1, self._steps + 1
        self._ledger.count(1)

    def account_for_round(self, before: Tensor) -> None:
        """Raises if the model has changed by other means than private steps, where that shows."""
        schema = self._models.schema
        now = schema.read(self._model).vector
        if not self._steps and not torch.equal(now, before):
            raise InputError(
                f"The site has 'privacy', and the model was trained without it. {_FIX}"
            )
        if moved := [
            e.name for e in schema.buffers if not torch.equal(now[e.span], before[e.span])
        ]:
            raise InputError(
                f"Training changed the buffer {moved[0]}, which no noise protects. Register it "
                "with persistent=False, so that it is not sent."
            )
        if self._ledger.epsilon() > self._options.epsilon:
            raise InputError("Passes over the loader have overlapped and gone past the budget.")
        self.record()
        self._steps = 0

    def record(self) -> None:
        if self._steps:
            self._ledger.save()


class _Batches:
    """Gives no batch in an epoch that the budget cannot pay for."""

    def __init__(self, loop: PrivateLoop, rows: int, rate: float, steps: int) -> None:
        self._loop, self._rows, self._rate, self._steps = loop, rows, rate, steps

    def __len__(self) -> int:
        return self._steps

    def __iter__(self) -> Iterator[list[int]]:
        for _ in range(self._steps if self._loop.may_begin_epoch(self._steps) else 0):
            self._loop.note_batch()
            yield secure.poisson_sample(self._rows, self._rate).tolist()
