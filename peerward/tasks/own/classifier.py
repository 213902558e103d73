"""Finds the inputs and the labels in a user's batches, so that triggers can be tried on them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from peerward.tasks.base import PAD, Classifier, Samples, TrainingHook
from peerward.tasks.batches import Path, length_of, map_tensors, target_key, tensors_of, to_device
from peerward.tasks.outputs import as_logits, main_output
from peerward.tasks.own.classifier_loss import is_for_classes
from peerward.tasks.tensors import TensorClassifier, extremes_of
from peerward.tasks.text.classifier import SPARE_TOKENS, TextClassifier

Function = Callable[[nn.Module, Any], Any]


class NotAClassifier(Exception):
    """The message completes the sentence 'Backdoors are not looked for, since …'.

    `label` is where the class labels are, if it is only the inputs that cannot be edited.
    """

    def __init__(self, reason: str, label: Path | None = None) -> None:
        super().__init__(reason)
        self.label = label


class OtherLoss(NotAClassifier):
    """The batches have a field like class labels, and the loss may read it as something else."""


class UserClassifier(ABC):
    """Turns a user's batches into the samples of `classifier`, and back."""

    classifier: Classifier

    def __init__(self, label: Path) -> None:
        self.label = label

    def labels(self, batch: Any) -> Tensor:
        return tensors_of(batch)[self.label].flatten().long()

    @abstractmethod
    def samples(self, batch: Any) -> Samples: ...

    def batch_of(self, samples: Samples) -> Any:
        return self.classifier.batch_of(samples)

    @abstractmethod
    def edited_loss(
        self, model: nn.Module, batch: Any, hook: TrainingHook, loss: Function
    ) -> Tensor:
        """The loss on a batch that an attack or a defence has edited."""


class _Tensors(UserClassifier):
    """Several input tensors are laid side by side, as the features of one."""

    def __init__(
        self, batches: Sequence[Any], inputs: list[Path], label: Path, classes: int, run: Function
    ) -> None:
        super().__init__(label)
        self._paths, self._run, self._template = inputs, run, batches[0]
        self._shapes = [tensors_of(batches[0])[path].shape[1:] for path in inputs]
        stored = [self.samples(batch).inputs for batch in batches]
        if any(each.shape[1:] != stored[0].shape[1:] for each in stored):
            raise NotAClassifier("the inputs differ in shape from batch to batch", label)
        extremes = extremes_of(torch.cat(stored))
        shape = tuple(stored[0].shape[1:])
        self.classifier = TensorClassifier.within(extremes, shape, classes, forward=self._forward)

    def samples(self, batch: Any) -> Samples:
        fields = tensors_of(batch)
        parts = [fields[path] for path in self._paths]
        parts = [p.float() if p.is_floating_point() else p.long() for p in parts]
        inputs = torch.cat([p.reshape(len(p), -1) for p in parts], 1) if parts[1:] else parts[0]
        return Samples(inputs, self.labels(batch))

    def _fields(self, inputs: Tensor) -> dict[Path, Tensor]:
        if len(self._paths) == 1:
            return {self._paths[0]: inputs}
        parts = inputs.split([shape.numel() for shape in self._shapes], dim=1)
        return {
            path: part.reshape(-1, *shape)
            for path, part, shape in zip(self._paths, parts, self._shapes, strict=True)
        }

    def batch_of(self, samples: Samples) -> Any:
        shape = -1, *tensors_of(self._template)[self.label].shape[1:]
        return self._batch(samples.inputs.clone(), {self.label: samples.labels.view(shape)})

    def _forward(self, model: nn.Module, inputs: Tensor) -> Any:
        return self._run(model, self._batch(inputs, {}))

    def _batch(self, inputs: Tensor, given: dict[Path, Tensor]) -> Any:
        """The batch's other fields do not change the logits, so any values serve for them."""
        fields, count = self._fields(inputs) | given, length_of(self._template)

        def field(path: Path, old: Tensor) -> Tensor:
            if path in fields:
                return fields[path].to(old.dtype)
            old = old.to(inputs.device)
            per_sample = old.ndim and len(old) == count
            return old[:1].repeat_interleave(len(inputs), 0) if per_sample else old

        return map_tensors(field, self._template)

    def edited_loss(
        self, model: nn.Module, batch: Any, hook: TrainingHook, loss: Function
    ) -> Tensor:
        samples = self.samples(batch)
        inputs, labels = hook.batch(self.classifier.prepare(samples.inputs), samples.labels)
        fields = self._fields(inputs) | {self.label: labels}

        def field(path: Path, old: Tensor) -> Tensor:
            return fields[path].to(old.dtype).reshape(old.shape) if path in fields else old

        return loss(model, map_tensors(field, batch))


class _Texts(UserClassifier):
    """Tokenised texts for a Hugging Face model, padded on either side."""

    def __init__(
        self, model: Any, batches: Sequence[Any], label: Path, classes: int, tokenizer: Any
    ) -> None:
        super().__init__(label)
        self._longest = getattr(model.config, "max_position_embeddings", None) or 1 << 20
        # Some models count positions from 2.
        self._longest -= 2
        self.classifier = TextClassifier.of(model, tokenizer, classes)

    def samples(self, batch: Any) -> Samples:
        ids = batch["input_ids"]
        real = batch["attention_mask"].bool() if "attention_mask" in batch else ids >= 0
        moved = (~real).long().argsort(dim=1, stable=True)
        ids = ids.masked_fill(~real, PAD).gather(1, moved)
        spare = max(0, min(SPARE_TOKENS, self._longest - ids.shape[1]))
        return Samples(functional.pad(ids, (0, spare), value=PAD).int(), self.labels(batch))

    def edited_loss(
        self, model: nn.Module, batch: Any, hook: TrainingHook, loss: Function
    ) -> Tensor:
        """A trigger may be a vector that no batch of ids can hold, so this is cross-entropy."""
        samples = self.samples(batch)
        edited = hook.batch(self.classifier.prepare(samples.inputs), samples.labels)
        return self.classifier.training_loss(model, *edited)


@torch.no_grad()
def find_classifier(
    model: nn.Module,
    batches: Sequence[Any],
    run: Function,
    loss: Function | None,
    declared: bool,
    tokenizer: Any = None,
) -> UserClassifier:
    """Raises NotAClassifier, with the reason. `declared` is whether the user says it is one."""
    device = next(model.parameters()).device
    batches = sorted(batches, key=length_of, reverse=True)
    first, count = to_device(batches[0], device), length_of(batches[0])
    try:
        output = run(model, first)
        logits = as_logits(output, count).float()
    except Exception:  # The user's batches are not of a usual form.
        raise NotAClassifier("logits= is not given and could not be inferred") from None
    if logits.ndim != 2 or len(logits) != count:
        shape = tuple(main_output(output).shape)
        raise NotAClassifier(f"the model's output of shape {shape} is not one logit a class")
    classes = logits.shape[1]
    candidates = list(_label_fields(batches, classes))
    label = next(
        (p for p in candidates if loss is None or _uses(loss, model, first, p, classes)), None
    )
    if label is None and not (candidates and declared):
        raise NotAClassifier("the batches hold no class labels for the model's outputs")
    label = label or candidates[0]
    if loss and not declared and not is_for_classes(loss, model, first, label, logits):
        raise OtherLoss(
            "the loss may not be a classifier's. If it is, say so with logits= in a script, or "
            "kind= in a Task"
        )
    if (
        isinstance(first, Mapping)
        and "input_ids" in first
        and hasattr(model, "get_input_embeddings")
    ):
        return _Texts(model, batches, label, classes, tokenizer)
    for inputs in _input_fields(first, label, count):
        found = _Tensors(batches, inputs, label, classes, run)
        try:
            again = found.classifier.logits(model, found.samples(first).inputs).float()
        except Exception:  # The model reads a field that is not a tensor.
            continue
        if torch.allclose(again, logits, rtol=1e-3, atol=1e-4):
            return found
    raise NotAClassifier(
        "the model's inputs are not one real tensor, or several float tensors", label
    )


def _label_fields(batches: Sequence[Any], classes: int) -> Iterator[Path]:
    """The fields that hold one class number a sample in every batch, the usual one first."""
    fields = [tensors_of(batch) for batch in batches]
    usual = (target_key(batches[0]),)
    for path in sorted(fields[0], key=lambda path: path != usual):
        values = [each.get(path) for each in fields]
        if all(
            value is not None
            and value.numel() == length_of(batch)
            and bool(torch.isin(value.cpu().double(), torch.arange(classes).double()).all())
            for value, batch in zip(values, batches, strict=True)
        ):
            yield path


def _uses(loss: Function, model: nn.Module, batch: Any, label: Path, classes: int) -> bool:
    """An autoencoder's batches may carry labels too, which its loss ignores."""

    def shifted(path: Path, value: Tensor) -> Tensor:
        return ((value.long() + 1) % classes).to(value.dtype) if path == label else value

    try:
        return float(loss(model, map_tensors(shifted, batch))) != float(loss(model, batch))
    except Exception:  # The field has a range of its own, so it is not the labels.
        return False


def _input_fields(batch: Any, label: Path, count: int) -> Iterator[list[Path]]:
    """The largest field alone, and then all the float fields together."""
    fields = {p: t for p, t in tensors_of(batch).items() if p != label and t.shape[:1] == (count,)}
    fields = {path: tensor for path, tensor in fields.items() if not tensor.is_complex()}
    if fields:
        yield [max(fields, key=lambda path: fields[path].numel())]
    floats = [path for path, tensor in fields.items() if tensor.is_floating_point()]
    if len(floats) > 1:
        yield floats
