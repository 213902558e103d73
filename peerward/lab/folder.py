"""The run folder: made once, never overwritten, and resumed only with the same settings."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from peerward.core.errors import InputError, listed
from peerward.core.events import Changed
from peerward.core.files import make_folder, require_empty, write_json, write_text
from peerward.core.settings import dump_yaml
from peerward.defences.lookup import policy_of
from peerward.lab.experiment import Experiment, load
from peerward.privacy.ledger import LEDGER
from peerward.runs.earlier import data_in
from peerward.runs.record import Record
from peerward.runs.stored import CONFIG, DATA, PLAN, SUMMARY, read_json

# Where and how patiently a run is carried out may change on a resume; what it computes may not.
_FREE = ("transport", "device", "threads", "imports", "diffusion")
_FREE_WITHIN = {
    "network": ("deadline", "patience", "startup", "min_rate", "quorum", "grace", "slow_sites"),
    "privacy": ("audit_data",),
    "task": ("data", "download"),
}
# A finished run can go on.
_MAY_GROW = ("training.rounds", "closing_rounds")


# Each site chooses these for itself, so it may also choose again.
_FREE_AT_A_SITE = ("defence.", "evaluate.", "training.lr", "training.epochs", "training.batch_size")


def check(out: Path, experiment: Experiment, resume: bool, at_site: bool = False) -> list[Changed]:
    """Returns the settings that a site has changed, beside those that its node logs by itself."""
    changes = []
    if not resume:
        require_empty(out, "Choose another folder with --out, or go on from it with --resume.")
    elif (out / CONFIG).exists():
        before, now = binding(load(out / CONFIG)), binding(experiment)
        # Each node logs a change in these. They stay in `binding`, as all ranks must agree on them.
        before |= {f"defence.{key}": now[f"defence.{key}"] for key in policy_of(experiment.defence)}
        may_change = at_site and _has_rounds_left(out, experiment)
        for key in before | now:
            is_longer = key in _MAY_GROW and now[key] > before[key]
            if before.get(key) == now.get(key) or is_longer:
                continue
            if may_change and key.startswith(_FREE_AT_A_SITE):
                # Another rule has other keys, which are no changes of their own.
                changes += (
                    [Changed(key, before[key], now[key])] if key in before and key in now else []
                )
            else:
                raise InputError(
                    f"Cannot resume {out}: {key} was {before.get(key)!r} and is now "
                    f"{now.get(key)!r}. Use the same settings, or a new folder."
                )
    elif out.is_file() or any(entry.suffix != ".partial" for entry in out.glob("*")):
        raise InputError(f"Cannot resume {out}: it is not a run folder, as it has no {CONFIG}.")
    return changes


def _has_rounds_left(out: Path, experiment: Experiment) -> bool:
    if not (experiment.checkpoints and (out / PLAN).exists()):
        return True
    record = Record(out, read_json(out / PLAN)["nodes"], experiment.training.rounds)
    record.refresh()
    done = [node.rounds_done for node in record.nodes.values() if node.pid]
    return not done or min(done) < record.rounds


def check_budget(out: Path, experiment: Experiment) -> None:
    """Without checkpoints a run starts over, and what it has spent of its budget stays spent."""
    ledgers = () if experiment.checkpoints else out.glob(f"nodes/*/{LEDGER}")
    if any(read_json(ledger).get("epsilon") for ledger in ledgers):
        raise InputError(
            f"Cannot resume {out}: it keeps no checkpoints, and has too little of its privacy "
            "budget left to start over. Move that folder away, which starts a new budget."
        )


def binding(experiment: Experiment) -> dict[str, Any]:
    """The settings that decide what a run computes, by dotted key."""
    flat = {}
    for section, value in experiment.resolved().items():
        if section in _FREE:
            continue
        if not isinstance(value, dict):
            flat[section] = value
            continue
        free = _FREE_WITHIN.get(section, ())
        flat |= {f"{section}.{key}": each for key, each in value.items() if key not in free}
    return flat


def remark_on_resume(out: Path, experiment: Experiment, data: dict[str, Any]) -> str | None:
    """What to tell the user of a run that has finished, or whose data has changed. Raises if it is
    both, as the first run's model would then pass for one of the new data."""
    earlier = data_in(out)
    has_changed = earlier and earlier["checksum"] not in (None, data["checksum"])
    if not (experiment.checkpoints and (out / PLAN).exists()):
        return None
    if _has_rounds_left(out, experiment):
        return "warning: the data has changed since the checkpoint" if has_changed else None
    rounds = experiment.training.rounds
    text = f"Nothing is left to train: {out} holds all {rounds} rounds of an earlier run"
    if has_changed:
        raise InputError(
            f"{text}, on other data. Use a new folder for a new run, or raise training.rounds to "
            "go on from that one."
        )
    return f"{text}."


def create(out: Path, experiment: Experiment, plan: dict[str, Any], data: dict[str, Any]) -> None:
    make_folder(out)
    if not (out / CONFIG).exists() or binding(load(out / CONFIG)) != binding(experiment):
        write_text(out / CONFIG, dump_yaml(experiment.resolved()))
    write_json(out / DATA, data)
    write_json(out / PLAN, plan)


def check_graph(out: Path, neighbours: Mapping[int, Sequence[int]]) -> None:
    """The settings name a graph file only by its path, so an edit shows only in the plan."""
    before = read_json(out / PLAN)["nodes"] if (out / PLAN).exists() else []
    stored = {node["id"]: node["neighbours"] for node in before}
    for node in sorted(stored.keys() | neighbours.keys()) if stored else ():
        was, now = (listed(graph.get(node, ())) or "none" for graph in (stored, neighbours))
        if stored.get(node) != list(neighbours.get(node, ())):
            raise InputError(
                f"Cannot resume {out}: the neighbours of node {node} were {was} and are now {now}. "
                "Use the same graph, or a new folder."
            )


def conclude(out: Path, record: Record, seconds: float, **facts: float) -> dict[str, Any]:
    """`facts` are further entries of the summary."""
    from peerward.runs.report.page import write_report

    record.refresh()
    summary = record.summary(seconds) | facts
    write_json(out / SUMMARY, summary)
    write_report(out)
    return summary
