"""The three private-probe scores (active-auditing paper, section 4) and robust z-scores."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import nn

from peerward.core.state import generator
from peerward.tasks.base import Classifier, Samples
from peerward.tasks.heads import Head

OWN_SAMPLES = 16
# For each score, this has whether log1p comes first, and the least median absolute deviation.
_SCALES = {"entropy": (True, 0.1), "smoothing": (False, 0.05), "kurtosis": (True, 0.1)}


@torch.no_grad()
def probe_scores(task: Classifier, model: nn.Module, data: Samples, seed: int) -> dict[str, float]:
    """Models scored with one seed meet the same probes."""
    rng = generator(seed)
    own = task.prepare(data.draw(OWN_SAMPLES, rng).inputs)

    logs = task.logits(model, task.unnatural_inputs(rng, data.labels.device)).float().log_softmax(1)
    certainty = 1 + (logs.exp() * logs).sum(1) / math.log(task.classes)
    entropy = (logs.amax(1).exp() * certainty).max()

    clean, noisy = (logits.float().log_softmax(1) for logits in task.smoothed(model, own, rng))
    smoothing = torch.exp(-task.smoothing_decay * (clean.exp() * (clean - noisy)).sum(1).mean())

    with Head(model) as head:
        task.ungrouped_logits(model, own)
    hidden = head.hidden.double()
    centred = hidden - hidden.mean(1, keepdim=True)
    kurtosis = (centred.pow(4).mean(1) / centred.square().mean(1).square()).mean()
    return {"entropy": float(entropy), "smoothing": float(smoothing), "kurtosis": float(kurtosis)}


def anomalies(scores: Mapping[int, Mapping[str, float]], literal: bool = False) -> dict[int, float]:
    """Each model's summed robust z-score; infinite where one of its scores is not finite.

    `literal` follows the paper's text. The default follows its authors' code: 0.6745 × z, with
    logarithms and floors that keep ordinary spread from counting as an anomaly.
    """
    usable = [key for key, own in scores.items() if all(map(math.isfinite, own.values()))]
    total = np.zeros(len(usable))
    for name, (logarithmic, floor) in _SCALES.items() if usable else ():
        values = np.array([scores[key][name] for key in usable])
        if logarithmic and not literal:
            values = np.log1p(values)
        deviation = np.abs(values - np.median(values))
        if literal:
            total += deviation / max(float(np.median(deviation)), 1e-12)
        else:
            total += 0.6745 * deviation / max(float(np.median(deviation)), floor)
    return dict.fromkeys(scores, math.inf) | dict(zip(usable, total.tolist(), strict=True))
