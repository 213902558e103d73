"""The `peerward` command. Each command imports what it needs, so that the light ones start fast."""

import sys
from typing import Annotated

import typer

from peerward import __version__
from peerward.cli import data, deploy, experiments, studies
from peerward.core.errors import PREFIX, InputError, RunError

app = typer.Typer(
    help="Peer-to-peer federated learning that stays clean when peers are hostile.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(experiments.app)
app.add_typer(studies.app)
app.add_typer(deploy.app)
app.add_typer(data.app)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"peerward {__version__}")
        raise typer.Exit


_VERSION = typer.Option(
    "--version", help="Prints the version.", callback=_print_version, is_eager=True
)


@app.callback()
def _options(version: Annotated[bool, _VERSION] = False) -> None:
    pass


def main() -> None:
    """Exits with 0 when done, 2 for bad input, and 1 for anything else."""
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    try:
        app(prog_name="peerward")
    except (InputError, RunError) as error:
        print(f"{PREFIX}{error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
