"""Commands that fetch public data, and that give every site's table the same encoding."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from peerward.cli.common import File, Set, say, stoppable
from peerward.core.errors import InputError
from peerward.core.files import make_folder, write_text
from peerward.core.options import canonical, parse
from peerward.core.settings import assignments, merged
from peerward.data.public.cache import NAMES

if TYPE_CHECKING:
    from peerward.data.tables.schema import TableSchema

app = typer.Typer()
MinRows = Annotated[
    int | None, typer.Option(min=1, help="A value that fewer rows hold is withheld. Default: 5.")
]
OutFile = Annotated[Path, typer.Option(help="The JSON file to write.", show_default=False)]


@app.command()
def data(
    names: Annotated[list[str], typer.Argument(help=f"Any of {', '.join(NAMES)}.")],
    mirror: Annotated[
        str | None, typer.Option(metavar="URL", help="A folder that has the same files.")
    ] = None,
) -> None:
    """Fetches public data sets into the cache, where the tasks of those names find them."""
    with stoppable("Nothing of the unfinished set is kept."):
        from peerward.data.public.sets import fetch

        for name in names:
            say(fetch(name, mirror))


@app.command()
def columns(
    file: File,
    out: OutFile,
    changes: Set = None,
    min_rows: MinRows = None,
) -> None:
    """Writes a summary of a site's table: counts, means, deviations and common categories."""
    from peerward.data.tables.disclosure import MIN_ROWS, summarise
    from peerward.lab.experiment import read_tree
    from peerward.tasks.tables.options import TableOptions

    tree = merged(read_tree(file), assignments(changes or []), Path.cwd())
    task = tree.get("task")
    if not isinstance(task, dict) or canonical(str(task.get("name"))) != "table":
        raise InputError(f"{file} has no table. Give it 'task: {{name: table, data: FILE}}'.")
    _write(out, *summarise(parse(TableOptions, task, "task"), min_rows or MIN_ROWS))


@app.command()
def schema(
    summaries: Annotated[list[Path], typer.Argument(help="What `peerward columns` wrote.")],
    out: OutFile,
) -> None:
    """Merges sites' summaries into the one schema that each gives as task.schema_file."""
    from peerward.data.tables.schema import fates, merge, read_schema

    # A pattern such as *.json also matches the schema from the time before.
    paths = [path for path in summaries if path.resolve() != out.resolve()]
    if not paths:
        raise InputError("--out is the only summary. Choose another file.")
    whole, warnings = merge({str(path): read_schema(path) for path in paths})
    _write(out, whole, fates(whole) + [f"warning: {text}" for text in warnings])


def _write(out: Path, table: "TableSchema", notes: list[str]) -> None:
    out = out.expanduser()
    if out.is_dir() or out.suffix.lower() != ".json":
        raise InputError(f"{out} must be a file whose name ends in .json.")
    make_folder(out.parent)
    write_text(out, table.model_dump_json(indent=2) + "\n")
    say("\n".join([*notes, f"Wrote {out}."]))
