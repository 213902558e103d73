"""Lets the settings that a script now gives its optimiser and scheduler win over a checkpoint's.

A checkpoint cannot tell a rate that the user has changed from one that a schedule has lowered. So
the settings as the script gave them are saved too, and a later start compares its own with those.
"""

import json
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from peerward.core.attributes import reachable
from peerward.core.errors import brief
from peerward.runs.kept import pack, unpack

Settings = list[dict[str, str]]


def read(kept: Collection[Any]) -> Settings:
    """Those of each parameter group and scheduler, as JSON texts."""
    return [_plain(holder) for holder in _holders(kept)]


def apply(kept: Collection[Any], before: Settings, now: Settings) -> tuple[Settings, list[str]]:
    """Call it once the checkpoint is loaded. `before` are the script's settings at the checkpoint.

    Returns the script's settings from here on, and a phrase for each one that has changed.
    """
    holders, loaded, changes = _holders(kept), read(kept), dict[str, str]()
    if not len(holders) == len(before) == len(now):
        return now, []
    settings = [dict(each) for each in before]
    for holder, old, new, saved in zip(holders, settings, now, loaded, strict=True):
        changed = [key for key in old if key in saved and new.get(key, old[key]) != old[key]]
        # What training has changed is progress, and not a setting. A plain rate may be both.
        is_scheduled = "initial_lr" in saved
        for key in changed:
            is_setting = not is_scheduled if key == "lr" else saved[key] == old[key]
            if is_setting and new[key] != saved[key]:
                was, holder[key] = _value(old[key]), _value(new[key])
                if key == "initial_lr" and was:
                    holder["lr"] = _value(saved["lr"]) * holder[key] / was
                name = "the learning rate" if key in ("lr", "initial_lr") else key
                if not key.startswith(("_", "base_")):
                    changes.setdefault(name, f"{name} from {brief(was)} to {brief(holder[key])}")
                old[key] = new[key]
    return settings, list(changes.values())


def _holders(kept: Collection[Any]) -> list[dict[str, Any]]:
    """Loading a state replaces a parameter group, so these are looked for anew each time."""
    holders = []
    for item in reachable(*kept):
        attributes = getattr(item, "__dict__", {})
        if hasattr(item, "step") and isinstance(attributes.get("param_groups"), list):
            holders += item.param_groups
        elif hasattr(item, "step") and "optimizer" in attributes and "last_epoch" in attributes:
            holders.append(attributes)
    return holders


def _plain(holder: dict[str, Any]) -> dict[str, str]:
    texts = {}
    for key, value in holder.items():
        with suppress(TypeError):  # Tensors, functions and other objects are no settings.
            texts[key] = json.dumps(pack(value))
    return {key: text for key, text in texts.items() if key != "param_names"}


def _value(text: str) -> Any:
    return unpack(json.loads(text))
