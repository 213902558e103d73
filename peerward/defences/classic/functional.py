"""`peerward.aggregate`: a stateless rule on a matrix."""

import math
import warnings
from typing import Any

import torch
from torch import Tensor

from peerward.core import registry
from peerward.core.errors import InputError, listed
from peerward.core.options import canonical, parse
from peerward.core.state import generator
from peerward.defences.classic.matrix import Inputs, MatrixRule


@torch.no_grad()
def aggregate(
    name: str,
    matrix: Any,
    beta: float = 0.2,
    *,
    own: int = 0,
    start: Tensor | None = None,
    seed: int = 0,
    **options: Any,
) -> Tensor:
    """Applies the rule `name` to an n×d matrix and returns a vector of length d.

    Row `own` is the node's own, for the rules that measure against it. Updates are taken from
    `start`; by default the rows are the updates. `options` are the rule's `defence` keys. Rows
    that hold NaN or infinity are left out, with a warning that names them. It is an error if
    the rule needs row `own` and that is one of them.
    """
    rule = registry.find("defence", canonical(name))
    stateless = isinstance(rule, type) and issubclass(rule, MatrixRule) and not rule.honest_only
    settings = parse(rule.Options, {"name": name, "beta": beta, **options}) if stateless else None
    if settings is None or settings.cache:
        raise InputError(f"'{name}' needs a node and its earlier rounds. Use it in peerward.run.")
    given = _as_matrix(matrix)
    rows: Any = given.to(torch.promote_types(given.dtype, torch.float32))
    if not 0 <= own < len(rows):
        raise InputError(f"own={own} is not a row of a matrix with {len(rows)}.")
    origin = rows.new_zeros(1).expand(rows.shape[1]) if start is None else torch.as_tensor(start)
    if origin.shape != rows.shape[1:] or not (start is None or origin.isfinite().all()):
        raise InputError(f"start must be a finite vector of length {rows.shape[1]}.")
    # A sum is the cheapest test. One that overflows is looked at again.
    suspects = [i for i, total in enumerate(rows.sum(1).tolist()) if not math.isfinite(total)]
    bad = [i for i in suspects if not rows[i].isfinite().all()]
    good = [i for i in range(len(rows)) if i not in bad]
    if not good:
        raise InputError("Every row holds NaN or infinity.")
    if own in bad and rule.measures_against_own:
        raise InputError(
            f"Row {own} holds NaN or infinity, and {name} measures the others against it. Give a "
            "finite row as own=."
        )
    if bad:
        warnings.warn(f"Left out row {listed(bad)}: NaN or infinity.", stacklevel=3)
        rows = [rows[i] for i in good]
    if settings.on_unmet == "refuse" and (problem := rule.unmet(settings, len(given))):
        raise InputError(f"{problem}. Lower beta, or pass on_unmet='fallback' or 'force'.")
    mine = good.index(own) if own in good else 0
    f = rule.assumed(settings, len(rows))
    inputs = Inputs(rows, f, origin.to(rows[0]), rows[mine], mine, generator(seed))
    mixed, warning = rule.apply(inputs, settings)
    if warning:
        warnings.warn(f"{warning}.", stacklevel=3)
    return mixed.vector.to(given.dtype) if given.is_floating_point() else mixed.vector


def _as_matrix(matrix: Any) -> Tensor:
    try:
        vectors = isinstance(matrix, list | tuple) and all(isinstance(r, Tensor) for r in matrix)
        given = torch.stack(list(matrix)) if vectors else torch.as_tensor(matrix)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"Expected an n×d matrix of numbers: {error}") from None
    if given.ndim != 2 or not given.numel() or given.is_complex():
        raise InputError(f"Expected a real n×d matrix, one input a row, not {tuple(given.shape)}.")
    return given.detach()
