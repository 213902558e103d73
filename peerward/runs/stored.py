"""The files of a run folder, and the figures that follow from them."""

import json
import math
from pathlib import Path
from typing import Any

from peerward.core.errors import InputError
from peerward.core.files import read_text, require_format

CONFIG, PLAN, SUMMARY, REPORT = "config.yaml", "plan.json", "summary.json", "report.html"
# A site writes this beside its own report.
STUDY_PAGE = "study.html"
# This says what was read from the user's files.
DATA = "data.json"
# These are in each node's folder.
CHECKPOINT, MODEL, DESCRIPTION = "checkpoint.safetensors", "model.safetensors", "model.json"
# Under early stopping, this folder holds the models of the rounds that may prove the best.
CANDIDATES = "candidates"
# A Hugging Face model that a script joined with is saved in this folder, in its own format.
PRETRAINED = "pretrained"
# Until a script ends, this folder holds its model as it was saved once, and this file in it says
# which of those tensors the checkpoint has anew.
UNFINISHED, LAYOUT = "unfinished", "layout.json"
# This file marks the run folder of a script that called `join`, which has no settings or plan.
JOINED = "peerward.json"
# This is the format of a run folder's JSON files, and of a sweep's index.
FORMAT = 1


def read_json(path: Path, limit: int = 1 << 30) -> dict[str, Any]:
    text = read_text(path, limit)
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise InputError(f"{path} is damaged: it is not the JSON that peerward wrote.")
    require_format(value.get("format"), FORMAT, path)
    return value


def exposure_pairs(plan: dict[str, Any], summary: dict[str, Any]) -> list[tuple[float, float]]:
    """Each honest node's predicted exposure and measured attack success."""
    return [
        (planned["exposure"], node["attack_success"])
        for planned, node in zip(plan["nodes"], summary["nodes"], strict=True)
        if node["role"] != "attacker"
        and None not in (planned.get("exposure"), node["attack_success"])
    ]


def kendall_tau(pairs: list[tuple[float, float]]) -> float | None:
    if len(pairs) < 2:
        return None
    from scipy.stats import kendalltau

    # Exposures are rounded, so that nodes in like places tie as they should.
    tau = float(kendalltau([round(x, 9) for x, _ in pairs], [y for _, y in pairs]).statistic)
    return None if math.isnan(tau) else round(tau, 4)
