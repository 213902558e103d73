"""All that opens what earlier releases stored. tests/stored/ has a folder from each of them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from peerward.core import events
from peerward.runs.stored import DATA, DESCRIPTION, read_json


def upgraded_checkpoint(tree: dict[str, Any]) -> dict[str, Any]:
    """With every key that a checkpoint has today."""
    node = tree["node"]
    added = {
        # These came after 6aa89d1.
        "rounds_done": node["round"],
        "offset": 0,
        "closing": 0,
        "has_mixed": node["round"] > 0,
        "copies": None,
        "kept": {},
        "is_newcomer": False,
        "distrusted": [],
        "constants": [],
        "slow": {},
        "trigger": {},
        # This came after a238d5c.
        "script": None,
    }
    sent = node["sent"] and {"is_compact": False} | node["sent"]
    return tree | {"node": added | node | {"sent": sent}}


def upgraded_model_rest(state: dict[str, Any]) -> dict[str, Any]:
    """a238d5c kept no frozen weight of a script's model."""
    return {"changed": {}, "first": state["frozen"]} | state


def checksum_in(metadata: Mapping[str, str]) -> str | None:
    """A checkpoint of 6aa89d1 has none."""
    return metadata.get("checksum")


def description_in(home: Path) -> dict[str, Any] | None:
    """A node's folder of 6aa89d1 has none, so its classes must be read from the data."""
    return read_json(home / DESCRIPTION) if (home / DESCRIPTION).exists() else None


def data_in(out: Path) -> dict[str, Any] | None:
    """What a run read. A folder of 6aa89d1 does not say, and one of a238d5c says less."""
    if not (out / DATA).exists():
        return None
    return {"checksum": None, "split_by_hash": False, "samples_asked_for": False} | read_json(
        out / DATA
    )


def may_renumber(out: Path) -> bool:
    """Whether labels may be given new indices, which never happens within a run that kept them."""
    descriptions = (description_in(log.parent) for log in out.glob(f"nodes/*/{events.LOG}"))
    return all(each and each.get("renumbered") for each in descriptions)


def may_split_by_hash(out: Path) -> bool:
    """A private run of a238d5c keeps its split, or it would be scored on rows that it has
    learnt."""
    data = data_in(out)
    return data is None or data["split_by_hash"]


def has_stale_model(home: Path) -> bool:
    """Whether a node went on past its saved model and was killed. a238d5c left that model there."""
    kinds = [event.kind for event in events.read(home / events.LOG)]
    ends = (kind for kind in reversed(kinds) if kind in ("round", "done", "stopped"))
    return next(ends, None) == "round"
