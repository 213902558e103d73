"""Judges the tests that give a neighbour one score for each class, of which one may stand out."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from peerward.defences.ward import calibration
from peerward.defences.ward.charges import Charge


class ClassScores(NamedTuple):
    """One test of one neighbour. `values` and their `noise` are in units of the median class's.
    `cause` is what moves the model toward a class that stands out. The place test also gives the
    `peaks` by class and place. The neighbour shows what is usual only for the classes for which it
    is a `witness`, or else for all."""

    values: Tensor
    noise: float
    cause: str
    blurred: bool
    peaks: Tensor | None = None
    witness: Tensor | bool = True


def lessened(values: Tensor, leeway: Tensor) -> Tensor:
    """Each class's excess over the median class is divided by its leeway."""
    return torch.minimum(values, 1 + (values - 1) / leeway)


def charges(
    scores: Mapping[int, ClassScores], few: Tensor, known: Collection[int], rate: float
) -> dict[int, Charge]:
    """`known` are the targets of the backdoors that the node has found.

    The node's own data cannot show what is usual for a class of which it has `few` samples. So
    there a neighbour answers only for its excess over the lowest of the other witnesses.
    """
    found = {}
    shown = {n: s.values.where(torch.as_tensor(s.witness), torch.inf) for n, s in scores.items()}
    for node, (values, noise, cause, blurred, *_) in scores.items():
        if others := [each for other, each in shown.items() if other != node]:
            usual = torch.stack(others).amin(0).nan_to_num(posinf=1).minimum(values)
            values = values - few * (usual - 1).relu()
        guilt, target = calibration.odd_one(values, known, rate, noise)
        found[node] = Charge(guilt, f"{cause} toward class {target}", target, blurred)
    return found
