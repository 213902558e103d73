"""Arguments and behaviour that several commands share."""

import atexit
import gc
import os
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from peerward.core.errors import PREFIX, InputError, RunError, Unfinished
from peerward.core.settings import assignments, read_yaml, tidy_keys
from peerward.core.signals import Stopped, stop_on_sigterm

if TYPE_CHECKING:
    from peerward.lab.experiment import Experiment

_NEEDED_BY_OPTIMISERS = "torch._dynamo"
File = Annotated[Path, typer.Argument(help="A YAML file.", show_default=False)]


def _in_home(path: Path) -> Path:
    """A shell leaves the ~ of --out=~/run as it is."""
    return path.expanduser()


Out = Annotated[
    Path, typer.Option(help="The folder to write.", show_default=False, callback=_in_home)
]
Set = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Changes a setting. Repeatable."),
]
Resume = Annotated[bool, typer.Option("--resume", help="Goes on from the folder's checkpoints.")]
Json = Annotated[bool, typer.Option("--json", help="Prints JSON.")]


def say(text: str) -> None:
    print(text, flush=True)


def experiment_from(file: Path, changes: list[str] | None) -> "Experiment":
    from peerward.lab.experiment import load

    return load(file, assignments(changes or []))


def is_site(file: Path) -> bool:
    """Whether it is a site's file, and not an experiment's."""
    from peerward.study.study_file import is_study_file

    return is_study_file(file) or bool({"id", "study"} & tidy_keys(read_yaml(file)).keys())


def print_table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    def text(value: Any) -> str:
        if isinstance(value, float):
            return f"{value:.3g}" if abs(value) < 100 else f"{value:.0f}"
        return "-" if value is None else str(value)

    cells = [list(header), *([text(value) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        say("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


@contextmanager
def _importing() -> Iterator[None]:
    """torch's modules make a million objects that live to the end. Searching them for garbage, as
    they load and again at exit, would take a third of a short command's time."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.freeze)


@contextmanager
def stoppable(advice: str) -> Iterator[None]:
    """Ends the command with the advice at Ctrl-C or SIGTERM."""
    stop_on_sigterm()
    try:
        yield
    except (KeyboardInterrupt, Stopped):
        raise RunError(f"Stopped. {advice}".strip()) from None


@contextmanager
def launching(advice: str = "") -> Iterator[None]:
    """For a command that forks: one thread, so that no pool exists to be inherited broken."""
    with stoppable(advice):
        with _importing():
            import torch

            from peerward.core.machine import keep_cuda_unstarted

            keep_cuda_unstarted()
            import_module(_NEEDED_BY_OPTIMISERS)
        torch.set_num_threads(1)
        yield


@contextmanager
def as_node(stopped_status: int = Unfinished.STATUS) -> Iterator[None]:
    """For a command that is itself a node. It leaves at once: a transport's threads may be
    blocked on a frozen peer, and would hold up or abort the interpreter's shutdown."""
    stop_on_sigterm()
    status, message = 0, ""
    try:
        with _importing():
            import_module(_NEEDED_BY_OPTIMISERS)
        yield
    except (KeyboardInterrupt, Stopped):
        status, message = (
            stopped_status,
            "Stopped unfinished. Go on from the checkpoint with --resume.",
        )
    except Unfinished as error:
        status, message = Unfinished.STATUS, str(error)
    except (InputError, RunError) as error:
        status, message = 2 if isinstance(error, InputError) else 1, str(error)
    except Exception:
        status = 1
        traceback.print_exc()
    sys.stdout.flush()
    if message:
        print(f"{PREFIX}{message}", file=sys.stderr, flush=True)
    os._exit(status)
