"""Reads a sample of the user's `audit` batches once, and tries their loss on it."""

from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import suppress
from itertools import islice
from typing import Any, Literal

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset

from peerward.core.blocks import split
from peerward.core.errors import InputError, users_code
from peerward.core.randomness import generators_in, global_generators, reseeded, seeded
from peerward.core.state import changed_since, checksum, generator, sums_of_bits
from peerward.tasks.base import Recipe
from peerward.tasks.batches import audit_sample, tensors_of, to_device
from peerward.tasks.own.objective import (
    Loss,
    Outputs,
    UserObjective,
    has_own_loss,
    usual_outputs,
)
from peerward.tasks.own.streaming import reloaded
from peerward.tasks.text.classifier import TextClassifier
from peerward.tasks.working_models import WorkingModels

_BATCH_SIZE = 32
# The audit batches are drawn from among this many of a loader's first.
_MOST_BATCHES = 100_000


def read_batches(audit: Any, device: torch.device) -> list[Any]:
    """The loader may be the one that the user trains from, so it must be left as it was."""
    fix = "Give audit= a DataLoader or a list of batches."
    if isinstance(audit, Tensor | Mapping | str) or not isinstance(audit, Iterable | Dataset):
        raise InputError(f"audit is a {type(audit).__name__}. {fix}")
    if isinstance(audit, tuple) and all(isinstance(column, Tensor) for column in audit):
        audit = [audit]
    sources = global_generators(device) + generators_in(audit)
    with reseeded(0, sources), users_code("The audit batches cannot be read", fix):
        batches = audit_sample(_spread_over(audit))
    if not batches:
        raise InputError(f"audit has no batches. {fix}")
    return batches


def _spread_over(audit: Any) -> Iterator[Any]:
    """Batches from all over the data where it can be indexed, as it may be sorted by class."""
    # Accelerate's loader counts its passes and, in a job of several ranks, waits for the others.
    audit = getattr(audit, "base_dataloader", audit)
    if isinstance(audit, Dataset):
        audit = DataLoader(audit, _BATCH_SIZE)
    if isinstance(audit, list | tuple):
        return iter(_shuffled(list(audit)))
    if type(audit) is not DataLoader:
        return iter(audit)
    if isinstance(audit.dataset, IterableDataset) or audit.batch_sampler is None:
        return iter(reloaded(audit, audit.dataset, batch_size=audit.batch_size))
    order = _shuffled(list(islice(audit.batch_sampler, _MOST_BATCHES)))
    return iter(reloaded(audit, audit.dataset, batch_sampler=order))


def _shuffled(items: list[Any]) -> list[Any]:
    return [items[i] for i in torch.randperm(len(items), generator=generator(0)).tolist()]


def usual_recipe(models: WorkingModels) -> Recipe:
    """How a defence trains a copy of a model whose optimiser it has not been shown."""
    return Recipe(lr=5e-5) if isinstance(models.classifier, TextClassifier) else Recipe()


def checksum_of(audit: Any, batches: list[Any]) -> str:
    """Of the audit data: its length, where it has one, and the batches that were read."""
    data = getattr(audit, "dataset", audit)
    size = len(data) if isinstance(data, Sized) and not isinstance(data, IterableDataset) else 0
    tensors = (
        t for batch in batches for t in tensors_of(batch).values() if t.layout == torch.strided
    )
    return f"{size} {checksum(tensors)}"


def class_names_of(audit: Any) -> list[Any]:
    """Those of a torchvision or a Hugging Face data set, in the order of their labels."""
    data = getattr(audit, "dataset", audit) if isinstance(audit, DataLoader) else audit
    while isinstance(data, Subset):
        data = data.dataset
    features = getattr(data, "features", None)
    if isinstance(features, Mapping):
        return list(getattr(features.get("labels", features.get("label")), "names", ()))
    names = getattr(data, "classes", None)
    is_remapped = getattr(data, "target_transform", None) is not None
    return (
        names
        if isinstance(names, list) and hasattr(data, "class_to_idx") and not is_remapped
        else []
    )


def find_objective(
    models: WorkingModels,
    batches: list[Any],
    loss: Loss | None,
    logits: Outputs | Literal[False] | None,
    tokenizer: Any,
    state: Tensor,
) -> UserObjective:
    """Tries the user's functions on a copy of the model with its `state`, and raises if they
    cannot serve."""
    first = to_device(batches[0], models.device)
    with users_code("The model cannot be copied for its audits", "Make copy.deepcopy work on it."):
        models.shed_autocast(lambda model: (loss or logits or usual_outputs)(model, first), state)
        model = models.load(state)
    if not callable(loss) and not (loss is None and (has_own_loss(model, first) or logits)):
        raise InputError("Give loss=, a function loss(model, batch) that returns a scalar.")
    if logits:
        fix = "It is called as logits(model, batch), with one audit batch."
        with users_code("logits= fails on the first batch", fix), torch.no_grad():
            logits(model, first)
    objective = UserObjective(
        model, batches, loss, logits or None, tokenizer=tokenizer, may_classify=logits is not False
    )
    moved = _moved(models, state)
    models.leaves_weights_alone = _leaves_weights_alone(models, objective, first, moved)
    _require_own_model(models, objective, batches, state, moved)
    return objective


def _moved(models: WorkingModels, state: Tensor) -> Tensor:
    """The state with noise. A large one has the same noise in each block, as drawing is slow."""
    moved = models.schema.blank(state.device).copy_(state)
    parts = split(moved)
    noise = 0.1 * torch.randn(len(parts[0]), generator=generator(0)).to(state)
    for part in parts:
        part += noise[: len(part)]
    for entry in models.schema.statistics:
        moved[entry.span] = state[entry.span]
    return moved


@torch.no_grad()
def _leaves_weights_alone(
    models: WorkingModels, objective: UserObjective, batch: Any, moved: Tensor
) -> bool:
    """Some layers edit their weights as they run, such as an embedding with `max_norm`."""
    model = models.load(moved)
    before = sums_of_bits(model)
    with suppress(Exception):  # A function may fail on other weights.
        objective.loss(model, batch)
    return not changed_since(before, model)


@torch.no_grad()
def _require_own_model(
    models: WorkingModels,
    objective: UserObjective,
    batches: list[Any],
    state: Tensor,
    moved: Tensor,
) -> None:
    """A function that uses the script's own model would give every neighbour the same score.

    One batch cannot show that: a survival loss is the same for any model where nobody has an event.
    """

    def answers(vector: Tensor, batch: Any) -> dict[str, Tensor]:
        model = models.view(vector)
        with seeded(0, models.device):
            found: dict[str, Any] = {"loss": torch.as_tensor(objective.loss(model, batch))}
            if objective.classifier:
                found["logits"] = objective.predict(model, batch).outputs
        return found

    constant = {"loss", "logits"}
    for batch in (to_device(each, models.device) for each in batches):
        try:
            after = answers(moved, batch)
        except Exception:  # A function that fails on other weights does depend on them.
            after = {}
        before = answers(state, batch)
        constant &= {n for n in after if torch.allclose(before[n], after[n], 0, 0, equal_nan=True)}
        if not constant:
            return
    raise InputError(
        f"{max(constant)}= gives the same result whatever model it is given, on every audit batch. "
        "Use its first argument, and not the script's own model, so that neighbours' can be tested."
    )
