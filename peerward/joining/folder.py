"""The run folder of a script. Several nodes may share one, each with a folder of its own in it."""

from collections.abc import Iterator
from contextlib import contextmanager

from peerward.core.errors import InputError
from peerward.core.files import locked, write_json
from peerward.joining.settings import Settings
from peerward.runs.record import node_folder
from peerward.runs.stored import FORMAT, JOINED, PLAN

# The workers of a killed script's data loader keep its port and its lock for a few seconds.
ORPHAN_SECONDS = 12.0


@contextmanager
def hold_folder(settings: Settings, node: int) -> Iterator[None]:
    """Makes the node's folder if it is new, and holds it against a second process."""
    out, home = settings.out, node_folder(settings.out, node)
    if (out / PLAN).exists() and (out / "nodes").exists() and not (out / JOINED).exists():
        raise InputError(
            f"{out} holds an experiment's run. Set the site's 'out' to another folder."
        )
    with locked(home, ORPHAN_SECONDS):
        if not (out / JOINED).exists():
            mark_folder(settings, node)
        yield


def mark_folder(settings: Settings, node: int) -> None:
    """Records the defence. Every node writes the same file, so each makes it in its own folder."""
    out, home = settings.out, node_folder(settings.out, node)
    try:
        write_json(
            home / JOINED, {"format": FORMAT, "defence": settings.defence.model_dump(mode="json")}
        )
        (home / JOINED).replace(out / JOINED)
    except OSError as error:
        raise InputError(f"Cannot write in {out}: {error.strerror}. Change 'out'.") from None
