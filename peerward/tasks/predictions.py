"""A model's answers to new rows, beside the user's own columns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from peerward.core.errors import InputError
from peerward.data.tables.table import Table

_BATCH = 64


@torch.no_grad()
def in_batches(run: Callable[[Tensor], Tensor], inputs: Tensor, model: nn.Module) -> Tensor:
    if not len(inputs):
        raise InputError("There is no row to predict. Check the file.")
    device = next(model.parameters()).device
    return torch.cat([run(some.to(device)).float().cpu() for some in inputs.split(_BATCH)])


@dataclass(frozen=True, eq=False)
class Predictions:
    """`answers` are new columns, with a value for each of the table's rows."""

    table: Table
    answers: Mapping[str, Sequence[Any]]
    notes: Sequence[str] = ()

    @classmethod
    def of(
        cls,
        table: Table,
        outputs: Tensor,
        description: Mapping[str, Any],
        notes: Sequence[str] = (),
    ) -> Self:
        """From the outputs of the model that has this description."""
        if "target" in description or description.get("kind") == "regression":
            return cls(table, {"prediction": _rounded(outputs[:, 0])}, notes)
        names = description["classes"]
        if description.get("kind") == "multi-label":
            chances = outputs.sigmoid()
            chosen = [";".join(names[at] for at in row.nonzero()) for row in outputs > 0]
        else:
            chances = outputs.softmax(1)
            chosen = [names[at] for at in outputs.argmax(1).tolist()]
        columns = zip(names, chances.T, strict=True)
        likelihoods = {f"probability {name}": _rounded(each) for name, each in columns}
        return cls(table, {"prediction": chosen, **likelihoods}, notes)


def _rounded(values: Tensor) -> list[float]:
    return [float(f"{value:.7g}") for value in values.tolist()]
