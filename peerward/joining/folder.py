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
        defence = settings.defence.model_dump(mode="json")
        try:
            # Every node writes the same marker, so each makes it in its own folder and moves it.
            write_json(home / JOINED, {"format": FORMAT, "defence": defence})
            (home / JOINED).replace(out / JOINED)
        except OSError as error:
            raise InputError(f"Cannot write in {out}: {error.strerror}. Change 'out'.") from None
        yield
