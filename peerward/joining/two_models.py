"""`peerward.audit`: tests a user's model against a reference, on the user's batches."""

import secrets
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from peerward.core.errors import InputError, listed
from peerward.core.randomness import seeded
from peerward.defences.ward.pair import Audit, compare
from peerward.joining.audit_batches import read_batches, usual_recipe
from peerward.joining.wrappers import unwrap
from peerward.tasks.base import Samples
from peerward.tasks.user_objective import UserObjective
from peerward.tasks.working_models import WorkingModels, copy_of


def audit(
    model: nn.Module,
    reference: nn.Module,
    data: Any,
    *,
    logits: Callable[[nn.Module, Any], Any] | None = None,
    tokenizer: Any = None,
    seed: int | None = None,
) -> Audit:
    """Tests a classifier for harm and backdoors that `reference` does not have.

    `data` is labelled batches, as for `join`. Neither model is changed. Without `seed`, each call
    searches afresh.
    """
    model, reference = unwrap(model)[0], unwrap(reference)[0]
    with torch.inference_mode(False):
        models = WorkingModels(_able_to_hold(model, reference), None)
        batches = read_batches(data, models.device)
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
            secret = secrets.token_hex(16) if seed is None else str(seed)
            return compare(models, samples, theirs, ours, usual_recipe(models), secret)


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
