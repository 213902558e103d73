"""The built-in metrics. Those that are shares are in percent.

They run on tensors, since every node scores itself in every round and scikit-learn takes longer to
import than a small round does. The tests hold them to scikit-learn's.
"""

import math

import torch
from torch import Tensor

from peerward.tasks.base import Kind


def built_in(kind: Kind | None, outputs: Tensor, targets: Tensor) -> dict[str, float]:
    if kind == "regression":
        return {"rmse": float((outputs.double() - targets).square().mean().sqrt())}
    if kind == "classification":
        return _classification(outputs, targets)
    if kind == "multi-label":
        return _multi_label(outputs.reshape(len(outputs), -1), targets.reshape(len(targets), -1))
    return {}


def percent(hits: Tensor) -> float:
    return 100 * int(hits.sum()) / hits.numel()


def _classification(logits: Tensor, labels: Tensor) -> dict[str, float]:
    """Balanced accuracy and AUC are means over the classes that the test samples have. With only
    one they are NaN, and are not reported."""
    hits, counts = logits.argmax(1) == labels, labels.bincount()
    present = counts.nonzero().flatten()
    recall = labels.bincount(weights=hits.double())[present] / counts[present]
    # The log-probabilities order the samples as the probabilities do, and do not round to 1.
    logs = logits.double().log_softmax(1)[:, present]
    return {
        "accuracy": percent(hits),
        "balanced_accuracy": 100 * float(recall.mean()) if len(present) > 1 else math.nan,
        "auc": _auc(logs, labels[:, None] == present),
    }


def _multi_label(logits: Tensor, targets: Tensor) -> dict[str, float]:
    """Each is a mean over the labels, and a label is predicted where its logit is positive."""
    truth = targets > 0.5
    hits = (logits > 0) == truth
    recalls = torch.stack([(hits & side).sum(0) / side.sum(0) for side in (truth, ~truth)])
    return {
        "accuracy": percent(hits),
        "balanced_accuracy": 100 * float(recalls.mean(0).nanmean()),
        "auc": _auc(logits, truth),
    }


def _auc(scores: Tensor, positive: Tensor) -> float:
    """The area under the ROC curve by the Mann–Whitney statistic, as a mean over columns."""
    areas = []
    for column, truth in zip(scores.T, positive.T, strict=True):
        found, others = column[truth], column[~truth].sort().values
        below = torch.searchsorted(others, found) + torch.searchsorted(others, found, right=True)
        areas.append(below.sum().double() / (2 * len(found) * len(others)))
    return 100 * float(torch.stack(areas).nanmean())
