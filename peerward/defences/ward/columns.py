"""Finds, for each neighbour, the few columns of a table that are the likeliest to be its trigger.

Training moves the weights of columns together as far as their values vary together. A trigger sets
a few columns whatever the others hold, so those move in a way that no real rows explain. An honest
neighbour has likeliest columns too, and no limit tells the two apart on every table. So nobody is
refused for them: the node only declines to learn from a neighbour what those columns do together.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from peerward.core.state import Entry
from peerward.defences.base import Round
from peerward.defences.ward.charges import record_of
from peerward.defences.ward.contrast import centred
from peerward.defences.ward.hearing import Case
from peerward.tasks.base import Samples
from peerward.tasks.tensors import TensorClassifier
from peerward.tasks.working_models import WorkingModels

# A suspected trigger has this many columns, and no more than a quarter of a row.
_COLUMNS = 3
# A trigger stays the same while noise changes, so this share of the earlier rounds is kept.
_KEPT = 0.9
# This share of the usual variance is added to each column's, since few rows hide some directions.
_FLOOR = 0.03
# These bound the work on a wide table: the rank of a history, and the rows and columns compared.
_RANK, _MOST = 64, 256
# To leave columns out costs a narrower table accuracy, and a repair alone is weak in a wide one.
_WIDE = 64


class Suspected(NamedTuple):
    """`signs` is 1 where the trigger sets a column high, -1 where it sets one low, and else 0.
    `target` is the class toward which it moves the neighbour's model."""

    signs: Tensor
    target: int


def stamped(task: TensorClassifier, rows: Tensor, signs: Tensor, reach: Tensor | float) -> Tensor:
    """The signed columns go the share `reach` of the way to that end of the inputs' range."""
    signs = signs.to(rows.device)
    ends = task.normalise((signs > 0).float()).to(rows)
    return torch.where(signs != 0, rows + reach * (ends - rows), rows)


class ColumnAudit:
    """One round's. The histories in `memory` outlive it."""

    def __init__(
        self,
        models: WorkingModels,
        data: Samples,
        view: Round,
        memory: dict[str, Any],
        rng: torch.Generator,
    ) -> None:
        task = models.task
        assert isinstance(task, TensorClassifier)
        self._models, self._task, self._own, self._memory = models, task, view.own, memory
        self._rows = task.prepare(data.draw(_MOST, rng).inputs)
        # A category that this node has never seen is no trigger, but what it must learn.
        self._numbers = task.is_number.nonzero().flatten()
        self._layer = _first_layer(models, task.shape[0])
        self._effects = self._effects_of(view.own)
        self._usual = _history(memory, self._effects - self._effects_of(view.start))

    def filtered(self, cases: Mapping[int, Case]) -> tuple[dict[int, Case], list[Suspected]]:
        """The neighbours as they are to be mixed, and the trigger that each is suspected of."""
        left, found = dict(cases), list[Suspected]()
        if not len(self._numbers):
            return left, found
        for node, case in cases.items():
            state = case.clipped(self._own)
            change = self._effects_of(state) - self._effects
            signs, measure = self._likeliest(_history(record_of(self._memory, node), change))
            left[node] = replace(case, state=self._without(case.state, signs, measure))
            # The weights do not show whether it is those signs or their opposite, but answers do.
            gains = self._gains(state, signs) - self._gains(self._own, signs)
            opposite, target = divmod(int(gains.argmax()), gains.shape[1])
            found.append(Suspected(-signs if opposite else signs, target))
        return left, found

    @torch.no_grad()
    def _gains(self, state: Tensor, signs: Tensor) -> Tensor:
        """How steeply each centred logit rises under `signs`, in row 0, and their opposite."""
        task, model = self._task, self._models.load_scratch(state)
        batches = self._rows, *(stamped(task, self._rows, each, 1.0) for each in (signs, -signs))
        means = torch.stack([task.logits(model, batch).float().mean(0) for batch in batches])
        # The ends of the range can be unequally far, which must not decide between the two.
        lengths = torch.stack([torch.dist(batch, self._rows) for batch in batches[1:]])
        return (centred(means[1:] - means[0]) / lengths[:, None]).nan_to_num(0)

    def _effects_of(self, state: Tensor) -> Tensor:
        """A row for each column: its first weights, or else the slopes of the logits in it."""
        if layer := self._layer:
            return state[layer.span].view(layer.shape).T.float().cpu()
        rows = self._rows.detach().requires_grad_()
        logits = self._task.logits(self._models.load_scratch(state), rows).float()
        totals = centred(logits).sum(0)
        slopes = [torch.autograd.grad(total, rows, retain_graph=True)[0] for total in totals]
        return torch.cat(slopes).T.float().cpu()

    def _likeliest(self, history: Tensor) -> tuple[Tensor, ...]:
        """The columns' signs, and their measure: a change of the columns' weights, multiplied by
        that, gives the part along the signs that the other columns do not explain."""
        width = len(history)
        columns = self._numbers[history[self._numbers].norm(dim=1).argsort(descending=True)[:_MOST]]
        theirs, own = history[columns], _unit(self._usual[columns])
        identity = torch.eye(len(columns))
        values = self._rows.float().cpu()[:, columns].T.corrcoef().nan_to_num(0)
        # The node's own updates show what its optimiser and its labels add to the correlations.
        usual = values.where(identity == 0, 1) + len(columns) * own @ own.T
        precision = torch.linalg.inv(usual / 2 + _FLOOR * identity)
        best = _sparse_direction(precision @ theirs, precision, max(1, min(_COLUMNS, width // 4)))
        found = best, precision @ best / (best @ precision @ best)
        return tuple(torch.zeros(width).index_put((columns,), each) for each in found)

    def _without(self, state: Tensor, signs: Tensor, measure: Tensor) -> Tensor:
        if not (layer := self._layer) or len(signs) < _WIDE:
            return state
        state = state.clone()
        theirs, own = (each[layer.span].view(layer.shape) for each in (state, self._own))
        theirs -= torch.outer((theirs - own) @ measure.to(state), signs.to(state))
        return state


def _first_layer(models: WorkingModels, width: int) -> Entry | None:
    """The model's first weight matrix, if it travels and has an input for each column."""
    matrices = (name for name, weight in models.model.named_parameters() if weight.ndim > 1)
    first = next(matrices, None)
    return next(
        (e for e in models.schema.floats if e.name == first and e.shape[1:] == (width,)), None
    )


def _history(record: dict[str, Any], change: Tensor) -> Tensor:
    """A matrix whose product with its transpose is that of the recent changes, each at length 1."""
    before = record.get("columns", change[:, :0]).cpu()
    both = torch.cat([math.sqrt(_KEPT) * before, _unit(change)], 1)
    directions, lengths, _ = torch.svd_lowrank(both, min(_RANK, *both.shape))
    record["columns"] = history = directions * lengths
    return history


def _unit(matrix: Tensor) -> Tensor:
    return (matrix / matrix.norm()).nan_to_num(0, 0, 0)


def _sparse_direction(changes: Tensor, precision: Tensor, count: int) -> Tensor:
    """The `count` signed columns along which the whitened `changes` are largest for their usual
    size. One greedy search starts from each column."""
    found, usual = changes @ changes.T, precision
    chosen = torch.eye(len(usual))
    for _ in range(min(count, len(usual)) - 1):
        ratios = _with_each(chosen, found) / _with_each(chosen, usual)
        best = ratios.masked_fill(chosen.repeat(1, 2) != 0, -math.inf).argmax(1, keepdim=True)
        chosen = chosen.scatter(1, best % len(usual), 1.0 - 2 * (best // len(usual)))
    return chosen[(_form(chosen, found) / _form(chosen, usual)).argmax()]


def _form(rows: Tensor, matrix: Tensor) -> Tensor:
    """The quadratic form of each row."""
    return (rows @ matrix * rows).sum(1)


def _with_each(rows: Tensor, matrix: Tensor) -> Tensor:
    """The quadratic form of each row with each column added, and then with each subtracted."""
    squares, shared = _form(rows, matrix)[:, None] + matrix.diagonal(), 2 * rows @ matrix
    return torch.cat([squares + shared, squares - shared], 1)
