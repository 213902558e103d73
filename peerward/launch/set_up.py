"""The two steps that set a study up: each site's card, and the organiser's study file."""

import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from peerward.core.addresses import INBOUND, is_loopback, split
from peerward.core.errors import InputError, brief, listed, unknown
from peerward.core.files import make_folder, read_text, write_text
from peerward.core.options import canonical, parse
from peerward.core.settings import Tree, dump_yaml, merged, read_yaml, tidy_keys
from peerward.data.tables.disclosure import MIN_ROWS, summarise
from peerward.data.tables.recoding import recoded_summary
from peerward.data.tables.schema import Described, TableSchema, fates, merge
from peerward.data.tables.table import column_key
from peerward.lab.experiment import Experiment, from_tree
from peerward.peer.options import NodeOptions
from peerward.study import certificates, study_file
from peerward.study.card import SUFFIX, Card, read_card, write_card
from peerward.study.options import StudyOptions
from peerward.study.organiser import Layout, certificates_for, next_members
from peerward.study.signed_file import MAX_BYTES
from peerward.study.site_keys import SITE_FILE
from peerward.tasks.tables.options import TableOptions

Say = Callable[[str], None]
_KEYS = "keys"


def make_card(
    folder: Path,
    name: str,
    address: str | None,
    changes: Tree,
    new_key: bool,
    min_rows: int | None,
    say: Say,
) -> None:
    """Writes the site's key, its site.yaml and its card in `folder`. `changes` go into site.yaml,
    whose other keys stay if it is there already."""
    file = folder / SITE_FILE
    own: Tree = {"study": study_file.FILE, "tls": {"folder": _KEYS}}
    own = merged(read_yaml(file) if file.exists() else own, changes, Path.cwd())
    if "study" not in own:
        raise InputError(f"{file} is of a site without a study. Run this in another folder.")
    if address and "listen" not in changes:
        own["listen"] = _listening(address)
    elif not address:
        own.pop("listen", None)
    whole = merged({}, own, folder)
    columns = _summary(whole.get("task", {}), min_rows or MIN_ROWS, say)
    keys = Path(whole["tls"]["folder"])
    card = folder / (re.sub(r"\W+", "-", name.casefold()).strip("-") + SUFFIX)
    facts: dict[str, Any] = {
        "name": name.strip(),
        "address": address or INBOUND,
        "columns": columns,
    }
    facts["study"] = own.get("consortium", "")
    make_folder(keys)
    if new_key and (keys / certificates.KEY).exists():
        (keys / certificates.KEY).replace(keys / f"replaced-{certificates.KEY}")
    if not (keys / certificates.KEY).exists():
        certificates.make_key(keys)
    fingerprint = write_card(card, certificates.read_key(keys / certificates.KEY), **facts)
    if not file.exists() or read_yaml(file) != own:
        write_text(file, dump_yaml(own))
    say(f"Send {card} to the organiser. Its fingerprint is {fingerprint}")
    say(f"Keep {keys} and {file} here, and put the study file that comes back beside them.")


def _listening(address: str) -> str:
    """Others may know the site by a name or an address that is its firewall's."""
    try:
        host, port = split(address)
    except ValueError as error:
        raise InputError(f"--address {error}.") from None
    return address if is_loopback(address) else f"{'[::]' if ':' in host else '0.0.0.0'}:{port}"


def _summary(task: Tree, min_rows: int, say: Say) -> dict[str, Any] | None:
    if canonical(str(task.get("name"))) != "table":
        if "data" in task and not Path(task["data"]).exists():
            raise InputError(f"There is nothing at {task['data']}. Check --data.")
        return None
    summary, notes = summarise(parse(TableOptions, task, "task"), min_rows)
    say("\n".join(notes))
    return summary.model_dump(mode="json")


def make_study(
    file: Path, card_files: Sequence[Path], out: Path, authority: Path, days: int, say: Say
) -> None:
    """`authority` is the organiser's own folder, which is made the first time."""
    layout, settings = _read_settings(file)
    cards = [read_card(each) for path in card_files for each in _cards_at(path)]
    kept = authority / study_file.FILE
    last = study_file.read_study(kept) if kept.exists() else None
    if out.exists() and not study_file.is_study_file(out):
        raise InputError(f"{out} exists and is no study file. Choose another --out.")
    members = next_members(layout, cards, last, authority, days)
    if any(card.content.columns for card in cards):
        settings["task"] = {"name": "table"} | settings.get("task", {})
    _require_valid(settings)
    table = _table(cards, settings, last, say)
    if not (authority / certificates.AUTHORITY).exists():
        certificates.make_authority(authority)
    key = certificates.read_key(authority / certificates.AUTHORITY_KEY)
    text = study_file.study_text(
        key,
        authority=read_text(authority / certificates.AUTHORITY, MAX_BYTES),
        certificates=certificates_for(members, last, authority, days),
        roster=json.loads(members.roster.signed(key)),
        settings=settings,
        table=table,
    )
    make_folder(out.parent)
    for path in (kept, out):
        write_text(path, text)
    say("Check each card's fingerprint with its site, by telephone:")
    for card in members.cards.values():
        say(f"  {card.fingerprint}  {card.content.name}, {card.content.address}")
    if members.revoked:
        say(f"Revoked for good: the earlier key of {listed(members.revoked)}.")
    if last and last.settings != settings:
        say("The settings have changed. A site takes them up when it is next started.")
    say(f"Send {out} to every site. Its fingerprint is {study_file.read_study(out).fingerprint}")
    say(f"Keep {authority} to yourself. You need it to add or revoke a site.")


def _cards_at(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    return sorted(each for each in path.iterdir() if each.suffix.lower() == SUFFIX)


def _read_settings(file: Path) -> tuple[Layout, Tree]:
    tree = tidy_keys(read_yaml(file))
    if "name" not in tree:
        raise InputError(f"{file} does not name the study. Add a line such as 'name: heart'.")
    about_members = {key: tree.pop(key) for key in ("edges", "degree", "weights") if key in tree}
    layout = parse(Layout, about_members | {"title": str(tree.pop("name"))})
    settings = merged({}, tree, file.parent)
    if isinstance(settings.get("task"), dict) and "name" in settings["task"]:
        settings["task"]["name"] = canonical(str(settings["task"]["name"]))
    if "imports" not in tree:
        settings.pop("imports", None)  # The refusal should name the key that the user wrote.
    study_file.require_harmless(settings, file)
    return layout, settings


def _require_valid(settings: Tree) -> None:
    """A mistake is cheaper to find here than at every site."""
    parse(
        StudyOptions, {key: settings[key] for key in StudyOptions.model_fields if key in settings}
    )
    parse(NodeOptions, {key: settings[key] for key in NodeOptions.model_fields if key in settings})
    if "name" in settings.get("task", {}):
        from_tree({key: settings[key] for key in Experiment.model_fields if key in settings})


def _table(
    cards: Sequence[Card], settings: Tree, last: study_file.StudyFile | None, say: Say
) -> dict[str, Any] | None:
    """The schema of all the cards' tables. It stays as it was while the task does, since another
    would make another model than the one that is being trained."""
    if settings.get("task", {}).get("name") != "table":
        return None
    if lacking := [card.content.name for card in cards if not card.content.columns]:
        raise InputError(
            f"The card of {listed(lacking)} has no columns. Have it made with --data and --label."
        )
    options = parse(TableOptions, settings["task"], "task")
    summaries = {card.content.name: _summary_in(card, options) for card in cards}
    columns = {column_key(c.name) for summary in summaries.values() for c in summary.columns}
    for name in options.ignore:
        if column_key(str(name)) not in columns:
            raise unknown("column in task.ignore:", name, columns)
    whole, warnings = merge(summaries)
    if last and last.table and last.settings.get("task") == settings["task"]:
        earlier = parse(TableSchema, last.table)
        merge(summaries | {"the study so far": earlier})
        whole = earlier
    classes = [f"Classes: {listed(whole.label.categories)}."] if whole.label.categories else []
    say("\n".join([*fates(whole), *classes, *(f"warning: {text}" for text in warnings)]))
    return whole.model_dump(mode="json")


def _summary_in(card: Card, options: TableOptions) -> TableSchema:
    try:
        summary = parse(TableSchema, card.content.columns)
    except InputError as error:
        raise InputError(f"The columns in {card.path} are not valid. {error}") from None
    texts = (
        text
        for c in (summary.label, *summary.columns)
        for text in (c.name, c.reason, *c.categories)
    )
    if odd := next((text for text in texts if not " ".join(text.split()).isprintable()), None):
        raise InputError(f"{card.path} has control characters in {brief(odd)}. Remove them.")
    ignored = {column_key(str(name)) for name in options.ignore}
    columns = [
        Described(name=column.name, kind="left out", reason="the study ignores it")
        if column_key(column.name) in ignored
        else column
        for column in summary.columns
    ]
    return recoded_summary(TableSchema(label=summary.label, columns=columns), options.recode)
