"""The attack `poison`: a backdoor for any task, made of two functions that the user names.

`edit(batch)` poisons every row of a batch. `success(model, batch)` says for each row that counts
whether the backdoor works on it. Both are imported only when a run is set up.
"""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, ClassVar

import torch
from pydantic import field_validator
from torch import Tensor, nn

from peerward.core import registry
from peerward.core.errors import InputError, brief, users_code
from peerward.core.options import Share
from peerward.lab.attacks.base import Attack, AttackOptions
from peerward.tasks.base import PAD, BatchHook, Classification, Objective, Samples, TrainingHook
from peerward.tasks.batches import length_of, map_tensors, tensors_of

_EDIT_USAGE = "It is called as edit(batch), and returns the batch with every row poisoned."
_SUCCESS_USAGE = (
    "It is called as success(model, batch), and returns one truth value for each row that counts."
)


class UserPoisonOptions(AttackOptions):
    edit: str
    success: str
    share: Share = 0.25

    @field_validator("edit", "success")
    @classmethod
    def _names_a_function(cls, name: str) -> str:
        module, _, function = name.strip().partition(":")
        if not module or not function:
            raise ValueError(f"{brief(name)} must be module:function")
        return name.strip()


class UserBackdoor:
    """The user's two functions. A failure or a wrong result of either is an InputError.

    The methods take batches as the task's data gives them, and leave them unchanged.
    """

    def __init__(self, options: UserPoisonOptions, objective: Objective) -> None:
        self._edit = _function(options.edit, "attack.edit")
        self._success = _function(options.success, "attack.success")
        self._objective = objective

    def poisoned(self, batch: Any, rows: int | None = None) -> Any:
        """The batch with its first `rows` poisoned, or all of them, fit for `objective.loss`."""
        plain = self._for_user(batch)
        count = length_of(plain)
        with users_code("attack.edit fails", _EDIT_USAGE):
            edited = self._edit(_copy_of(plain))
        spliced = _spliced(edited, plain, count if rows is None else rows, count, "batch")
        return self._for_objective(spliced)

    @torch.no_grad()
    def successes(self, model: nn.Module, batch: Any) -> Tensor:
        """One boolean for each row of an unpoisoned batch that counts."""
        plain = self._for_user(batch)
        with users_code("attack.success fails", _SUCCESS_USAGE):
            result = self._success(model, _copy_of(plain))
        return _truth_values(result, length_of(plain))

    def _for_user(self, batch: Any) -> Any:
        """A built-in classifier stores bytes or padded ids. The user gets what its model takes."""
        return self._objective.batch_of(batch) if isinstance(batch, Samples) else batch

    def _for_objective(self, batch: Any) -> Any:
        if not isinstance(self._objective, Classification):
            return batch
        if isinstance(batch, Mapping):
            ids = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, PAD)
            return Samples(ids.int(), batch["labels"])
        return Samples(*batch)


class PoisonedRows(BatchHook):
    """One round's training, in which the option `share` of the rows are poisoned."""

    def __init__(self, attack: "UserPoison", number: int, start: Tensor) -> None:
        self.attack, self.number, self.start = attack, number, start
        # What rounding leaves over goes to the next batch, or small batches would get no poison.
        self._rows_due = 0.0

    def edit(self, batch: Any) -> Any:
        self._rows_due += self.attack.options.share * length_of(batch)
        rows = min(round(self._rows_due), length_of(batch))
        self._rows_due -= rows
        return self.attack.user_backdoor.poisoned(batch, rows) if rows > 0 else batch


class UserPoison(Attack):
    """Trains and mixes like an honest node, on batches that are partly poisoned.

    A subclass can set `hook_type` to a `PoisonedRows` with a `penalty`, and override `craft`.
    """

    Options: ClassVar[type[AttackOptions]] = UserPoisonOptions
    hook_type: type[PoisonedRows] = PoisonedRows

    @cached_property
    def user_backdoor(self) -> UserBackdoor:
        objective = self.context.models.objective
        assert objective is not None
        return UserBackdoor(self.options, objective)

    def lesson(self, number: int, start: Tensor) -> TrainingHook:
        return self.hook_type(self, number, start)


def _function(name: str, key: str) -> Callable[..., Any]:
    with users_code(f"The module of {key} fails on import", "Correct it."):
        found = registry.find("attack", name, key)
    if not callable(found):
        raise InputError(f"{key} '{name}' must be a function.")
    return found


def _copy_of(batch: Any) -> Any:
    """The user's functions may edit their argument in place."""
    return map_tensors(lambda _, tensor: tensor.clone(), batch)


def _spliced(edited: Any, plain: Any, rows: int, count: int, place: str) -> Any:
    """The first `rows` of `edited` and the rest of `plain`, which has `count` rows.

    `place` names this part of the batch in a message.
    """
    if isinstance(plain, Tensor):
        return _spliced_tensor(edited, plain, rows, count, place)
    if isinstance(plain, Mapping):
        if not isinstance(edited, Mapping) or edited.keys() != plain.keys():
            raise _wrong_form(place, edited, plain)
        fields: Any = copy.copy(plain) if hasattr(plain, "__setitem__") else {}
        for key in plain:
            fields[key] = _spliced(edited[key], plain[key], rows, count, f"{place}[{key!r}]")
        return fields
    if isinstance(plain, list | tuple):
        if not isinstance(edited, list | tuple) or len(edited) != len(plain):
            raise _wrong_form(place, edited, plain)
        if len(plain) == count and not tensors_of(plain):
            items = [*edited[:rows], *plain[rows:]]
        else:
            pairs = enumerate(zip(edited, plain, strict=True))
            items = [_spliced(new, old, rows, count, f"{place}[{at}]") for at, (new, old) in pairs]
        return type(plain)(*items) if hasattr(plain, "_fields") else type(plain)(items)
    if dataclasses.is_dataclass(plain):
        if type(edited) is not type(plain):
            raise _wrong_form(place, edited, plain)
        result = copy.copy(plain)
        vars(result).update(_spliced(vars(edited), vars(plain), rows, count, place))
        return result
    return plain


def _spliced_tensor(edited: Any, plain: Tensor, rows: int, count: int, place: str) -> Tensor:
    if not isinstance(edited, Tensor) or edited.shape != plain.shape:
        raise _wrong_form(place, edited, plain)
    if edited.is_floating_point() and not plain.is_floating_point():
        raise _wrong_form(place, edited, plain)
    edited = edited.to(plain)
    if plain.shape[:1] == (count,):
        return torch.cat([edited[:rows], plain[rows:]])
    if not torch.allclose(edited, plain, rtol=0, atol=0, equal_nan=True):
        raise InputError(
            f"attack.edit changes {place}, which does not have one entry for each of the batch's "
            f"{count} rows. Edit only tensors whose first dimension is the rows."
        )
    return plain


def _wrong_form(place: str, edited: Any, plain: Any) -> InputError:
    return InputError(
        f"attack.edit returns {_form(edited)} for {place}, which was {_form(plain)}. "
        "Return the batch in the form and the shapes that it came in."
    )


def _form(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a {value.dtype} tensor of shape {tuple(value.shape)}"
    if isinstance(value, Mapping):
        return f"a dict with the keys {brief(list(value))}"
    if isinstance(value, list | tuple):
        return f"a {type(value).__name__} of {len(value)}"
    return "None" if value is None else f"a {type(value).__name__}"


def _truth_values(result: Any, rows: int) -> Tensor:
    problem = f"attack.success returns {_form(result)} for {rows} rows. {_SUCCESS_USAGE}"
    try:
        values = torch.as_tensor(result)
    except (TypeError, ValueError, RuntimeError):
        raise InputError(problem) from None
    # An empty list becomes a tensor of floats.
    are_booleans = values.dtype == torch.bool or not values.numel()
    if not are_booleans or values.ndim != 1 or len(values) > rows:
        raise InputError(problem)
    return values.bool().cpu()
