"""The objective of a user's own model, loss and batches, worked out by trying them."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from peerward.core.errors import InputError, users_code
from peerward.tasks.base import Kind, Language, Objective, Prediction, Samples, TrainingHook
from peerward.tasks.batches import Path, length_of, map_tensors, target_key, tensors_of, to_device
from peerward.tasks.instructions.continuation import is_causal
from peerward.tasks.outputs import as_logits, main_output
from peerward.tasks.own.classifier import (
    NotAClassifier,
    OtherLoss,
    UserClassifier,
    find_classifier,
)

Loss = Callable[[nn.Module, Any], Tensor]
Outputs = Callable[[nn.Module, Any], Any]


def is_transformers_model(model: nn.Module) -> bool:
    """It is told by its methods, so that transformers need not be imported."""
    return hasattr(model, "save_pretrained") and hasattr(model, "config")


def has_own_loss(model: nn.Module, batch: Any) -> bool:
    return is_transformers_model(model) and ("labels",) in tensors_of(batch)


def usual_outputs(model: nn.Module, batch: Any) -> Any:
    """Runs the model on whatever in the batch is not the targets."""
    if not isinstance(batch, Mapping):
        return model(batch[0] if isinstance(batch, list | tuple) else batch)
    targets = target_key(batch)
    inputs = {k: v for k, v in batch.items() if k != targets and isinstance(v, Tensor)}
    if len(inputs) == 1 and not is_transformers_model(model):
        return model(*inputs.values())
    return model(**inputs)


def transformers_loss(model: nn.Module, batch: Any) -> Tensor:
    return model(**batch).loss


class UserObjective(Objective):
    """`model` and `batches` are only tried, in evaluation mode, and are not kept."""

    def __init__(
        self,
        model: nn.Module,
        batches: Sequence[Any],
        loss: Loss | None,
        outputs: Outputs | None = None,
        targets: Callable[[Any], Tensor] | None = None,
        kind: Kind | None = None,
        tokenizer: Any = None,
        may_classify: bool = True,
    ) -> None:
        batches = list(map(_as_pair, batches))
        first = to_device(batches[0], next(model.parameters()).device)
        if loss is None and is_transformers_model(model) and isinstance(first, Mapping):
            loss = transformers_loss if "labels" in first else None
        self._loss, self._outputs, self._targets = loss, outputs or usual_outputs, targets
        self._adapter: UserClassifier | None = None
        self._label: Path | None = None
        # This is the shape and dtype of a classifier's input, if its batches are plain pairs.
        self.sole_input: dict[str, Any] | None = None
        if loss is not None:
            first = first_with_a_loss(model, batches, loss)
        is_text = isinstance(first, Mapping) and {"input_ids", "labels"} <= first.keys()
        if is_text and first["labels"].shape == first["input_ids"].shape and is_causal(model):
            self.language, self._predicts = Language.of(model, tokenizer), False
            self.why_no_classifier = "the task is a language model"
            return
        has_other_loss = not may_classify
        if not may_classify:
            self.why_no_classifier = "logits=False says that it is no classifier"
        elif kind in (None, "classification"):
            try:
                given = outputs is not None or kind is not None
                self._adapter = find_classifier(
                    model, batches, self._outputs, loss, given, tokenizer
                )
                self.classifier, self._label = self._adapter.classifier, self._adapter.label
            except NotAClassifier as reason:
                self.why_no_classifier, self._label = str(reason), reason.label
                has_other_loss = isinstance(reason, OtherLoss)
        else:
            self.why_no_classifier = f"the task is {kind}"
        self.sole_input = _sole_input(first) if self._adapter else None
        self.kind = kind or ("classification" if self._label else None)
        if not (self.kind or has_other_loss):
            self.kind = self._guess_kind(model, first)
        self._predicts = bool(self.kind) or self._pair_or_none(model, first) is not None
        if loss is None and self.kind is None:
            raise InputError(
                "No usual loss fits this model and its batches. Give loss=, a function "
                "loss(model, batch) that returns a scalar."
            )

    @property
    def predicts(self) -> bool:
        """Whether there are outputs and targets for metrics, and not only a loss."""
        return self._predicts

    def samples(self, batch: Any) -> Samples:
        assert self._adapter is not None
        return batch if isinstance(batch, Samples) else self._adapter.samples(batch)

    def batch_of(self, samples: Samples) -> Any:
        assert self._adapter is not None
        return self._adapter.batch_of(samples)

    def loss(self, model: nn.Module, batch: Any, hook: TrainingHook | None = None) -> Tensor:
        batch = _as_pair(batch)
        if hook is not None and type(hook) is not TrainingHook:
            if self._adapter:
                return self._adapter.edited_loss(model, batch, hook, self.loss)
            batch = _edited(batch, hook)
        if self._loss is not None:
            return self._loss(model, batch)
        return self._usual_loss(*self._pair(model, batch))

    def predict(self, model: nn.Module, batch: Any) -> Prediction:
        batch = _as_pair(batch)
        if not self._predicts:
            return Prediction(self.loss(model, batch))
        outputs, targets = self._pair(model, batch)
        loss = self._loss(model, batch) if self._loss else self._usual_loss(outputs, targets)
        return Prediction(loss, outputs, targets)

    def _raw_pair(self, model: nn.Module, batch: Any) -> tuple[Tensor, Tensor]:
        if self._targets:
            targets = self._targets(batch)
        else:
            targets = tensors_of(batch)[self._label] if self._label else batch[target_key(batch)]
        return main_output(self._outputs(model, batch)), torch.as_tensor(targets)

    def _pair(self, model: nn.Module, batch: Any) -> tuple[Tensor, Tensor]:
        """Outputs and targets in the shapes that losses and metrics of this kind take."""
        outputs, targets = self._raw_pair(model, batch)
        if self.kind == "classification":
            return as_logits(outputs, targets.numel()).float(), targets.flatten().long()
        if self.kind is None:
            return outputs, targets
        # Shapes such as (n, 1) and (n,) would be broadcast to (n, n) without any error.
        return outputs.float().reshape(targets.shape), targets.float()

    @torch.no_grad()
    def _pair_or_none(self, model: nn.Module, batch: Any) -> tuple[Tensor, Tensor] | None:
        try:
            return self._raw_pair(model, batch)
        except Exception:  # Any failure means that the batch is not of a usual form.
            return None

    def _guess_kind(self, model: nn.Module, batch: Any) -> Kind | None:
        pair = self._pair_or_none(model, batch)
        if pair is None or pair[0].numel() != pair[1].numel():
            return None
        binary = bool(((pair[1] == 0) | (pair[1] == 1)).all())
        return "multi-label" if binary else "regression"

    def _usual_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        if self.kind == "classification":
            return functional.cross_entropy(outputs, targets)
        if self.kind == "multi-label":
            return functional.binary_cross_entropy_with_logits(outputs, targets)
        return functional.mse_loss(outputs, targets)


def _as_pair(batch: Any) -> Any:
    """Samples share their memory with the data, and a model may edit its input."""
    return (batch.inputs.clone(), batch.labels) if isinstance(batch, Samples) else batch


def _sole_input(batch: Any) -> dict[str, Any] | None:
    if not isinstance(batch, list | tuple) or len(batch) != 2 or not isinstance(batch[0], Tensor):
        return None
    return {"shape": tuple(batch[0].shape[1:]), "dtype": str(batch[0].dtype)}


def _edited(batch: Any, hook: TrainingHook) -> Any:
    """A hook gets the first tensor that is not the targets, and the targets."""
    fields, target = tensors_of(batch), (target_key(batch),)
    source = next(path for path in fields if path != target)
    inputs, targets = hook.batch(fields[source], fields.get(target))  # type: ignore[arg-type]
    return map_tensors(lambda path, old: {source: inputs, target: targets}.get(path, old), batch)


@torch.no_grad()
def first_with_a_loss(model: nn.Module, batches: Sequence[Any], loss: Loss) -> Any:
    """The first batch on which the loss is finite. Some have none, such as a survival loss's batch
    without an event. Raises if the loss cannot serve."""
    for batch in batches:
        batch = to_device(batch, next(model.parameters()).device)
        if math.isfinite(value := _tried(model, batch, loss)):
            return batch
    raise InputError(
        f"The loss is {value} on every batch that was tried. Look for NaN or infinity in the data "
        "and in the model."
    )


def _tried(model: nn.Module, batch: Any, loss: Loss) -> float:
    fix = "It is called as loss(model, batch), with one batch of the data, and returns a scalar."
    if isinstance(loss, nn.modules.loss._Loss):
        raise InputError(
            f"loss is {type(loss).__name__}, which takes outputs and targets. Wrap it, as in "
            "loss=lambda model, batch: criterion(model(batch[0]), batch[1])."
        )
    with users_code("The loss fails on the first batch", fix):
        value = loss(model, batch)
    if not isinstance(value, Tensor | float) or torch.as_tensor(value).numel() != 1:
        found = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else repr(type(value))
        raise InputError(
            f"The loss returns {found} for {length_of(batch)} samples, and must return a scalar. "
            "Take its mean."
        )
    return float(value)
