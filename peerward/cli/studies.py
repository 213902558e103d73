"""Commands for setting up a study, and for seeing how it goes."""

import json
import os
import subprocess
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from peerward.cli.common import File, Json, Set, as_node, print_table, say
from peerward.cli.data import MinRows
from peerward.core.errors import InputError
from peerward.core.settings import assignments, merged

if TYPE_CHECKING:
    from peerward.runs.study_view import StudyView

app = typer.Typer()
SiteFile = Annotated[Path, typer.Argument(help="A site's file, or its study file.")]
_WATCH_SECONDS = 2.0
_SCORES_SHOWN = 4


@app.command()
def card(
    name: Annotated[str, typer.Option(help="The site's name, as others will read it.")],
    address: Annotated[
        str | None, typer.Option(help="Its host:port. Leave it out if the site only dials out.")
    ] = None,
    data: Annotated[Path | None, typer.Option(help="Its own data, which stays there.")] = None,
    label: Annotated[
        str | None, typer.Option(help="For a table: the label's column, by name or from 0.")
    ] = None,
    study: Annotated[str | None, typer.Option(help="The one study that the card is for.")] = None,
    out: Annotated[Path, typer.Option(help="The site's folder.")] = Path(),
    min_rows: MinRows = None,
    new_key: Annotated[bool, typer.Option("--new-key", help="Replaces the site's key.")] = False,
    changes: Set = None,
) -> None:
    """At a site: makes its key and its site.yaml, and a card to send to the organiser."""
    from peerward.launch.set_up import make_card

    keys: dict[str, Any] = {"task.data": str(data)} if data else {}
    if label is not None:
        keys |= {
            "task.name": "table",
            "task.label_column": int(label) if label.isdecimal() else label,
        }
    if study:
        keys["consortium"] = study
    make_card(
        out.expanduser(), name, address, keys | assignments(changes or []), new_key, min_rows, say
    )


@app.command()
def study(
    settings: File,
    cards: Annotated[list[Path], typer.Argument(help="Every site's card, or a folder of them.")],
    out: Annotated[Path, typer.Option(help="The file to write.")] = Path("study.json"),
    authority: Annotated[
        Path | None,
        typer.Option(help="Your key's folder. Default: authority/ beside the settings."),
    ] = None,
    days: Annotated[int, typer.Option(min=1, max=36_500, help="How long it is valid.")] = 365,
) -> None:
    """For the organiser: signs the study file. A site whose card is left out is revoked."""
    from peerward.launch.set_up import make_study

    out = out.expanduser()
    out = out / "study.json" if out.is_dir() else out
    make_study(settings, cards, out, authority or settings.parent / "authority", days, say)


@app.command()
def alone(
    file: SiteFile,
    script: Annotated[
        list[str] | None, typer.Argument(help="After --, the command that runs your own script.")
    ] = None,
    changes: Set = None,
) -> None:
    """Trains the site's recipe without neighbours, to show what the study gains it."""
    from peerward.runs.alone import VARIABLE

    if script:
        try:
            status = subprocess.run(script, env=os.environ | {VARIABLE: "1"}).returncode
        except OSError as error:
            raise InputError(f"Cannot run {script[0]}: {error.strerror}.") from None
        if status:
            raise typer.Exit(status)
        _compare(file, changes)
        return
    with as_node():
        from peerward.launch.site import run_alone
        from peerward.net.site import load_site

        run_alone(*load_site(file, assignments(changes or [])), say)
        _compare(file, changes)


def _compare(file: Path, changes: list[str] | None) -> None:
    from peerward.runs.alone import gain, scores_alone
    from peerward.runs.record import node_folder
    from peerward.runs.report.page import write_report
    from peerward.study.heard_file import read_heard

    out, node = _place(file, changes)
    if not (scores := scores_alone(out, node)):
        raise InputError("The run alone has left no scores. Call peer.report in the script.")
    heard = read_heard(node_folder(out, node))
    if heard and (found := gain(scores, heard.own.scores)):
        say(f"This site {found}.\nreport: {write_report(out)}")
    else:
        say("The site's report will show these scores beside the study's.")


def _place(file: Path, changes: list[str] | None) -> tuple[Path, int]:
    """The site's run folder and its id."""
    from peerward.study.site_keys import read_site_file, with_study

    tree = with_study(merged(read_site_file(file), assignments(changes or []), Path.cwd()))
    if not isinstance(tree.get("id"), int):
        raise InputError(f"{file} is not a site's file, as it has no 'id' or 'study'.")
    return Path(tree["out"]), tree["id"]


@app.command()
def status(
    file: SiteFile,
    as_json: Json = False,
    watch: Annotated[bool, typer.Option("--watch", help="Repeats until the site ends.")] = False,
    out: Annotated[Path | None, typer.Option(help="Also writes the consortium's page.")] = None,
    changes: Set = None,
) -> None:
    """Shows the whole study as this site knows it: who is up, rounds, scores and refusals."""
    from rich.console import Console

    from peerward.runs.study_view import read_view

    place = _place(file, changes)
    while True:
        view = read_view(*place)
        if as_json:
            say(json.dumps(view.as_json(), indent=None if watch else 2))
        else:
            if watch:
                Console().clear()
            _print_view(view)
        if out:
            from peerward.runs.report.page import write_study_page

            write_study_page(view, out)
        if not (watch and view.heard.is_running):
            return
        time.sleep(_WATCH_SECONDS)


def _print_view(view: "StudyView") -> None:
    from peerward.runs.study_view import NOT_HEARD, duration, headline, refusal_line
    from peerward.study.outcome import SHORT_DIGEST

    names = list(dict.fromkeys(name for site in view.sites for name in site.status.scores))
    names = list(dict.fromkeys([*view.heard.own.scores, *names]))[:_SCORES_SHOWN]
    rows = []
    for site in view.sites:
        own = site.status
        place = f"{own.round}/{own.rounds}" if own.rounds else own.round
        left = None if site.seconds_left is None else duration(site.seconds_left)
        model = own.digest[:SHORT_DIGEST] if own.digest else None
        scores = [own.scores.get(name) for name in names]
        rows.append(
            [
                site.name,
                site.state,
                None if site.state == NOT_HEARD else place,
                left,
                *scores,
                model,
            ]
        )
    say(f"{headline(view)}\n")
    print_table(["site", "state", "round", "left", *names, "model"], rows)
    lines = [refusal_line(each) for each in view.refusals()] or ["Nobody has refused a state."]
    say("\n".join(["", *lines, *filter(None, [view.result])]))
