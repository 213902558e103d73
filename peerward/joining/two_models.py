"""`peerward.audit`: tests a user's model against a reference, on the user's batches."""

import secrets
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from peerward.auditing.comparison import Comparison
from peerward.auditing.pair import Audit, ModuleComparison, audit_classifier, audit_language
from peerward.core.errors import InputError, listed
from peerward.core.randomness import seeded
from peerward.core.seeds import derive
from peerward.core.state import generator
from peerward.joining.audit_batches import read_batches
from peerward.joining.wrappers import unwrap
from peerward.tasks.base import Language, Samples
from peerward.tasks.instructions.continuation import is_causal
from peerward.tasks.own.objective import UserObjective
from peerward.tasks.twin import copy_of
from peerward.tasks.working_models import WorkingModels


def audit(
    model: nn.Module,
    reference: nn.Module,
    data: Any,
    *,
    logits: Callable[[nn.Module, Any], Any] | None = None,
    tokenizer: Any = None,
    seed: int | None = None,
) -> Audit:
    """Tests a classifier or a causal model for backdoors that `reference` does not have.

    `data` is labelled batches, as for `join`. Neither model is changed. Without `seed`, each call
    searches afresh.
    """
    model, reference = unwrap(model)[0], unwrap(reference)[0]
    rng = generator(derive(secrets.token_hex(16) if seed is None else str(seed)))
    with torch.inference_mode(False):
        batches = read_batches(data, next(reference.parameters()).device)
        if _is_language(batches[0]) and is_causal(suspect := copy_of(model)):
            trusted = _without_adapters_of(model, reference)
            language = Language.of(model, tokenizer)
            return audit_language(ModuleComparison(language, batches, trusted, suspect.eval(), rng))
        models = WorkingModels(_able_to_hold(model, reference), None)
        with seeded(0, models.device), models.auditing():
            objective = UserObjective(
                models.model.eval(),
                batches,
                None,
                logits,
                kind="classification",
                tokenizer=tokenizer,
            )
            if objective.classifier is None:
                raise InputError(f"audit compares classifiers, and {objective.why_no_classifier}.")
            models.objective = objective
            samples = models.audit_data(batches)
            assert isinstance(samples, Samples)
            ours = models.schema.read(reference).vector
            theirs: Tensor = models.schema.read(model).vector.to(ours)
            return audit_classifier(Comparison(models, samples, ours, {0: theirs}, rng))


def _is_language(batch: Any) -> bool:
    has_both = isinstance(batch, Mapping) and {"input_ids", "labels"} <= batch.keys()
    return has_both and batch["labels"].shape == batch["input_ids"].shape


def _without_adapters_of(model: Any, reference: nn.Module) -> nn.Module:
    """A copy of the reference. PEFT puts its adapters into the base model itself, so a user who
    passes that base has passed the suspect again."""
    if hasattr(model, "get_base_model") and model.get_base_model() is reference:
        twin: Any = copy_of(model)
        twin.base_model.disable_adapter_layers()
        return twin.eval()
    return copy_of(reference).eval()


def _able_to_hold(model: nn.Module, reference: nn.Module) -> nn.Module:
    """A copy of the reference, in which every parameter that differs is part of the state."""
    theirs, ours = model.state_dict(), reference.state_dict(keep_vars=True)
    shapes = [{name: tensor.shape for name, tensor in each.items()} for each in (theirs, ours)]
    if differing := sorted(n for n in theirs | ours if shapes[0].get(n) != shapes[1].get(n)):
        raise InputError(
            f"The model and the reference differ in their tensors, at {listed(differing, 4)}. "
            "Give two models of one architecture."
        )
    changed = [
        parameter
        for name, parameter in ours.items()
        if isinstance(parameter, nn.Parameter)
        and not torch.equal(parameter, theirs[name].to(parameter))
    ]
    return copy_of(reference, trainable=changed or reference.parameters())
