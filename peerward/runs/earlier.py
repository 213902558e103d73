"""All that opens what earlier releases stored. tests/stored/ has a folder from each of them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from peerward.core import event_log
from peerward.core.errors import InputError
from peerward.core.events import Done, RoundDone, Stopped
from peerward.core.registry import REMOVED_WARD_KEYS
from peerward.core.settings import Tree, read_yaml
from peerward.core.state import Schema
from peerward.runs.stored import CONFIG, DATA, DESCRIPTION, JOINED, PLAN, read_json
from peerward.tasks.batches import map_tensors

# A neighbour whose last state did harm starts with this much evidence against it.
_HARMED = 2.0


def upgraded_settings(file: Path) -> Tree:
    """The settings in a file. If it is a run folder's own, the keys that `ward` has lost are left
    out. In any other file they stay, so that its author is told of them."""
    tree = read_yaml(file)
    defence = tree.get("defence")
    if _is_stored(file) and isinstance(defence, dict) and defence.get("name") == "ward":
        tree["defence"] = {k: v for k, v in defence.items() if k not in REMOVED_WARD_KEYS}
    return tree


def require_current_attack(file: Path) -> None:
    """Raises if `file` is the settings of a run whose attack can no longer be run."""
    attack = read_yaml(file).get("attack") if _is_stored(file) else None
    if not isinstance(attack, dict):
        return
    name = attack.get("name")
    if name == "framer" or (name == "evader" and {"stealth", "allowance"} <= attack.keys()):
        raise InputError(
            f"{file.parent} was run with an earlier release's attack '{name}', which is gone, so "
            "it cannot be resumed or run again. Its report, bundle, export and audit still work. "
            "Start a new run in another folder."
        )


def _is_stored(file: Path) -> bool:
    return file.name == CONFIG and (file.parent / PLAN).exists()


def upgraded_checkpoint(tree: dict[str, Any], home: Path) -> dict[str, Any]:
    """The checkpoint from the node's folder `home`, with every key that one has today."""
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
        # These came after a238d5c.
        "script": None,
        "policy": {},
        "largest_update": 0.0,
        "early_stop": None,
    }
    upgraded = added | node
    upgraded["sent"] = node["sent"] and {"is_compact": False, "scores": ""} | node["sent"]
    # `policy` came with the memory that `ward` has today.
    if "policy" not in node and _defence_of(upgraded, home) == "ward":
        upgraded["policy"] = {"mode": "refuse", "trust": [], "block": []}
        upgraded["rule"] = _upgraded_ward_memory(node["rule"])
    return tree | {"node": upgraded}


def _defence_of(node: Mapping[str, Any], home: Path) -> str | None:
    """The name of the rule that wrote an earlier checkpoint. Only a script's may say so itself."""
    out = home.parent.parent
    if node["script"]:
        return node["script"]["defence"]
    if (out / JOINED).exists():
        return read_json(out / JOINED)["defence"]["name"]
    return read_yaml(out / CONFIG)["defence"]["name"] if (out / CONFIG).exists() else None


def _upgraded_ward_memory(old: Mapping[str, Any]) -> dict[str, Any]:
    """What still has a meaning of the memory of `ward` from before it had detectors."""
    records = old.get("neighbours", {})
    memory: dict[str, Any] = {
        "evidence": {
            node: max(record["doubt"], _HARMED if record["harmed"] else 0.0)
            for node, record in records.items()
        },
        "idle": [int(node) for node, record in records.items() if record.get("idle")],
    }
    if "step" in old:
        memory["yardsticks"] = {"own": old["step"]}
    if "first" in old.get("losses", {}):
        memory["first_loss"] = old["losses"]["first"]
    if "sentences" in old:
        memory["detectors"] = {"sentences": {"known": old["sentences"]}}
    return memory


def as_held(node: Mapping[str, Any], schema: Schema) -> dict[str, Any]:
    """A checkpoint's states. a238d5c held those of a model in half precision as float32, with
    bits that the model lacked."""
    states = {key: node[key] for key in ("state", "sent", "copies")}
    states = map_tensors(lambda _, t: t.to(schema.dtype) if t.is_floating_point() else t, states)
    vector = states["state"]["vector"]
    for entry in schema.floats:
        vector[entry.span] = vector[entry.span].to(entry.dtype)
    return states


def upgraded_model_rest(state: dict[str, Any]) -> dict[str, Any]:
    """a238d5c kept no frozen weight of a script's model, and kept every gradient."""
    return {"changed": {}, "first": state["frozen"], "spent gradients": []} | state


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
    data = {"split_by_hash": False, "samples_asked_for": False} | read_json(out / DATA)
    # An earlier checksum is of rows as they were stored then.
    return data if "is_earlier" in data else data | {"is_earlier": True, "checksum": None}


def read_earlier(out: Path) -> dict[str, Any] | None:
    """If an earlier release began this run, the description of its model, which may be empty."""
    homes = [log.parent for log in out.glob(f"nodes/*/{event_log.LOG}")]
    if not homes or not (data_in(out) or {"is_earlier": True})["is_earlier"]:
        return None
    return next(filter(None, map(description_in, homes)), {})


def may_renumber(out: Path) -> bool:
    """Whether labels may be given new indices, which never happens within a run that kept them."""
    descriptions = (description_in(log.parent) for log in out.glob(f"nodes/*/{event_log.LOG}"))
    return all(each and each.get("renumbered") for each in descriptions)


def may_split_by_hash(out: Path) -> bool:
    """A private run of a238d5c keeps its split, or it would be scored on rows that it has
    learnt."""
    data = data_in(out)
    return data is None or data["split_by_hash"]


def has_stale_model(home: Path) -> bool:
    """Whether a node went on past its saved model and was killed. a238d5c left that model there."""
    logged = reversed(event_log.read(home / event_log.LOG))
    ends = (event for event in logged if isinstance(event, RoundDone | Done | Stopped))
    return isinstance(next(ends, None), RoundDone)
