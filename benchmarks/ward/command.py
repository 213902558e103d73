"""Measures defences on many models, with and without attackers, and writes one table.

The groups jobs, honest and gtsrb run by default. The groups more and held-out run only if --only
names them, or has a glob that starts with their name. Finished cells are kept in --out, and are
not run again.
"""

import argparse
import json
import re
import sys
from pathlib import Path

from common import ROOT

from peerward.core.errors import InputError, unknown
from peerward.core.options import parse
from peerward.defences.lookup import rule_type
from ward import table
from ward.cells import POOLED, Cell, Column
from ward.recordings import is_recorded
from ward.replay import print_replay
from ward.rows import DEFAULT_GROUPS, selected
from ward.workers import prepare_process, run_cells

_DEFAULT_RULES = ("mean", "ward", "oracle", POOLED)
_RECORDED_RULES = ("mean", "oracle")


def _count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python benchmarks/ward", description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, default=Path("data"), help="The folder of the data sets.")
    add("--out", type=Path, default=ROOT / "runs" / "benchmarks" / "ward")
    add("--seeds", type=int, nargs="+", default=[1])
    add("--only", nargs="+", default=DEFAULT_GROUPS, metavar="GLOB", help="Groups, or rows' names.")
    add(
        "--rules",
        nargs="+",
        metavar="RULE",
        help="Each is a name, module:Class, LABEL=module:Class or LABEL=JSON, such as "
        f"""'wide={{"name":"trimmed-mean","beta":0.3}}'. Default: {" ".join(_DEFAULT_RULES)}.""",
    )
    add("--again", nargs="+", default=[], metavar="RULE", help="Runs these rules' cells again.")
    add("--workers", type=_count, default=1, help="Cells that run at once, on one thread each.")
    add("--rounds", type=_count, help="Trains for only this many rounds, as a quick trial.")
    mode = parser.add_mutually_exclusive_group().add_argument
    mode("--list", action="store_true", help="Prints the selected rows.")
    mode("--table", action="store_true", help="Writes the table of the cells that have finished.")
    mode(
        "--record",
        action="store_true",
        help="Saves every round's states, under mean for a clean row and oracle for an attacked "
        "one. Without --rules, no other cell runs.",
    )
    mode("--replay", action="store_true", help="Prints the verdicts of --rules on recordings.")
    return parser


def column_of(text: str) -> Column:
    """One value of --rules. Raises InputError if it names no rule, or a key that the rule lacks."""
    label, _, value = text.partition("=")
    if not re.fullmatch(r"\w[\w.:+-]*", label):
        raise InputError(f"The rule '{text}' needs a plain label, as in LABEL=JSON.")
    try:
        defence = json.loads(value) if value.startswith("{") else {"name": value or label}
    except json.JSONDecodeError as error:
        raise InputError(f"The settings of the rule '{label}' are not JSON: {error}.") from None
    if "name" not in defence:
        raise InputError(f"The settings of the rule '{label}' have no \"name\". Add it.")
    if defence["name"] != POOLED:
        parse(rule_type(defence).Options, defence, "defence")
    return Column(label, defence)


def main() -> int:
    # A rule given as module:Class may be in the working folder.
    sys.path.append(str(Path.cwd()))
    try:
        return _run(_parser().parse_args())
    except InputError as error:
        print(error, file=sys.stderr)
        return 2


def _run(given: argparse.Namespace) -> int:
    rows = selected(given.only)
    if given.list:
        print("\n".join(f"{row.group:9} {row.name}" for row in rows))
        return 0
    columns = _columns(given)
    cells = [
        Cell(row, column, seed, given.data.resolve(), given.out.resolve(), given.rounds)
        for seed in dict.fromkeys(given.seeds)
        for row in rows
        for column in columns
        if column.applies_to(row)
    ]
    if given.replay:
        prepare_process()
        for cell in cells:
            print_replay(cell)
        return 0
    failed = [] if given.table else run_cells(_due(cells, given), given.workers, given.record)
    text = table.markdown(rows, columns, cells)
    given.out.mkdir(parents=True, exist_ok=True)
    (given.out / "table.md").write_text(text, encoding="utf-8")
    print(text, end="")
    if failed:
        print(f"Failed: {', '.join(cell.name for cell in failed)}", file=sys.stderr)
    return 1 if failed else 0


def _columns(given: argparse.Namespace) -> list[Column]:
    texts = list(given.rules or _DEFAULT_RULES)
    if given.replay:
        texts = given.rules or ["ward"]
    elif given.record:
        texts = [*_RECORDED_RULES, *(given.rules or ())]
    columns = [column_of(text) for text in dict.fromkeys(texts)]
    labels = [column.label for column in columns]
    if len(set(labels)) < len(labels):
        raise InputError("Two rules have the same label. Rename one.")
    for label in given.again:
        if label not in labels:
            raise unknown("rule in --again:", label, labels)
    return columns


def _due(cells: list[Cell], given: argparse.Namespace) -> list[Cell]:
    """The cells to run. Those of --again are forgotten now, so a broken-off run can go on."""
    if given.record and not given.rules:
        cells = [cell for cell in cells if cell.is_reference]
    for cell in cells:
        lacks_recording = given.record and cell.is_reference and not is_recorded(cell.recording)
        if lacks_recording or cell.column.label in given.again:
            cell.forget()
    return [cell for cell in cells if cell.stored() is None]
