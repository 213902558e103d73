"""Commands for running and studying experiments."""

import json
import time
from pathlib import Path
from typing import Annotated, Any

import typer

from peerward.cli.common import (
    File,
    Json,
    Out,
    Resume,
    Set,
    as_node,
    experiment_from,
    is_site,
    launching,
    print_table,
    say,
)
from peerward.core.errors import InputError, listed
from peerward.core.settings import assignments
from peerward.runs.notices import figures, in_words

app = typer.Typer()


@app.command()
def demo(
    out: Annotated[Path | None, typer.Option(help="Default: a new folder in runs/.")] = None,
) -> None:
    """Runs one backdoor attack without and with the defence, as real processes."""
    with launching():
        from peerward.launch.demo import run_demo

        run_demo(out or Path("runs", time.strftime("demo-%Y%m%d-%H%M%S")), say)


@app.command()
def run(
    file: File,
    out: Out,
    changes: Set = None,
    resume: Resume = False,
    quiet: Annotated[bool, typer.Option("--quiet", help="Prints only errors.")] = False,
) -> None:
    """Runs one experiment."""
    with launching("Go on from the checkpoints with --resume."):
        from peerward.launch.run import run_experiment

        summary = run_experiment(experiment_from(file, changes), out, resume, quiet)
    if not quiet:
        _conclusion(summary, out)


@app.command()
def worker(file: File, out: Out, changes: Set = None, resume: Resume = False) -> None:
    """Runs one node of an experiment as a torchrun rank."""
    with as_node(stopped_status=1):
        from peerward.launch.worker import run_worker
        from peerward.net.rendezvous import Ranks

        ranks = Ranks.from_environment()
        try:
            summary = run_worker(experiment_from(file, changes), out, resume, ranks)
        except InputError:
            # torchrun ends every rank when one exits. Let the first say it, once for the host.
            time.sleep(10 if ranks.local_rank else 0)
            raise
        if summary:
            _conclusion(summary, out)


def _conclusion(summary: dict[str, Any], out: Path) -> None:
    line = in_words(figures(summary), ", ") + ("" if summary["accuracy"] is None else "%")
    if summary["attack_success"] is not None:
        worst = summary["worst_attack_success"]
        line += f", attack success {summary['attack_success']:.1f}% (worst node {worst:.1f}%)"
    if summary["fallen"]:
        line += f"; node {listed(summary['fallen'])} did not finish"
    say(f"{line}\nreport: {out / 'report.html'}")


@app.command()
def plan(
    file: File,
    changes: Set = None,
    as_json: Json = False,
    picture: Annotated[
        Path | None, typer.Option(help="Draws the graph: .png, .svg or .pdf.")
    ] = None,
    data: Annotated[bool, typer.Option("--data", help="Also reads the data.")] = False,
) -> None:
    """Shows the graph, roles, risk and unmet preconditions, without training."""
    from peerward.lab.plan import make_plan

    if data and is_site(file):
        from peerward.launch.site import site_data

        lines = site_data(file, assignments(changes or []))
        say(json.dumps({"data": lines}, indent=2) if as_json else "\n".join(lines))
        return
    made = make_plan(experiment_from(file, changes))
    described = made.describe()
    if data:
        from peerward.lab.reading import data_lines, graph_line
        from peerward.lab.setup import assignments as places
        from peerward.lab.setup import load_workload

        workload = load_workload(made.experiment)
        places(made, workload)
        described["data"] = [*data_lines(workload), graph_line(made)]
    if picture:
        from peerward.runs.report.figures import save_plan

        save_plan(described, picture)
    if as_json:
        say(json.dumps(described, indent=2, allow_nan=False))
    else:
        _print_plan(described)
    made.require_met()


def _print_plan(plan: dict[str, Any]) -> None:
    if "data" in plan:
        say("\n".join([*plan["data"], ""]))
    titles = {"id": "node", "name": "name", "role": "role", "distance": "hops to attacker"}
    titles |= {"exposure": "exposure", "bound": "bound"}
    keys = [key for key in titles if key in plan["nodes"][0]]
    rows = [[*(node[key] for key in keys), listed(node["neighbours"])] for node in plan["nodes"]]
    print_table([*(titles[key] for key in keys), "neighbours"], rows)
    say(f"\nEclipsed defenders: {listed(plan['eclipsed']) or 'none'}")
    if model := plan["diffusion"]:
        error = "unbounded" if model["rho_err"] is None else f"{model['rho_err']:.3f}"
        say(
            f"Spectral radius of the spread: {model['spectral_radius']:.3f}; "
            f"rho_err: {error}; rho_nom: {model['rho_nom']:.3f}"
        )
    for kind in ("unmet", "warnings"):
        for text in plan[kind]:
            say(f"{kind.removesuffix('s')}: {text}")


@app.command()
def sweep(
    file: File,
    out: Out,
    changes: Set = None,
    only: Annotated[
        list[str] | None, typer.Option(metavar="AXIS=VALUE", help="Keeps these cells.")
    ] = None,
    jobs: Annotated[int | None, typer.Option(min=1, max=1024, help="Cells at a time.")] = None,
    part: Annotated[str | None, typer.Option(metavar="K/N", help="Runs one of N shares.")] = None,
) -> None:
    """Runs a grid of experiments, skipping those that are finished."""
    with launching("The same command goes on from here."):
        from peerward.lab.sweep import load_sweep
        from peerward.launch.sweep import run_part, run_sweep

        cells = load_sweep(file, assignments(changes or []), assignments(only or []))
        if part is None:
            run_sweep(cells, out, jobs, say)
        else:
            run_part(cells, part, out, jobs, say)


@app.command()
def report(
    paths: Annotated[list[Path], typer.Argument(help="A run, a sweep, or sites' bundles.")],
    out: Annotated[Path | None, typer.Option(help="The page to write.")] = None,
) -> None:
    """Writes one page that needs no network: report.html, or consortium.html for bundles."""
    from peerward.runs.report.page import report_on

    say(str(report_on(paths, out)))


@app.command()
def export(
    folder: Annotated[Path, typer.Argument(help="A run folder.")],
    out: Out,
    node: Annotated[int | None, typer.Option(help="Default: the first honest node.")] = None,
    changes: Set = None,
) -> None:
    """Writes one node's model, with its classes and preprocessing, to load without peerward."""
    from peerward.lab.export import export_model

    say(export_model(folder, out, node, assignments(changes or [])))


@app.command()
def predict(
    model: Annotated[Path, typer.Argument(help="A folder that `peerward export` has written.")],
    data: Annotated[Path, typer.Argument(help="A table, a folder of pictures or a file of texts.")],
    out: Annotated[Path, typer.Option(help="The CSV file to write.", show_default=False)],
    changes: Set = None,
) -> None:
    """Runs an export on new data, which is prepared as its training data was."""
    from peerward.lab.predict import predict

    say("\n".join(predict(model, data, out.expanduser(), assignments(changes or []))))


@app.command()
def audit(
    models: Annotated[
        list[Path], typer.Argument(help="Safetensors files, Hugging Face, adapter or run folders.")
    ],
    task: Annotated[str | None, typer.Option(help="A task's name, or an experiment file.")] = None,
    changes: Set = None,
    seed: Annotated[int | None, typer.Option(help="Default: fresh probes each time.")] = None,
    as_json: Json = False,
    reference: Annotated[
        Path | None, typer.Option(help="A model that you trust. A finding then gives status 1.")
    ] = None,
) -> None:
    """Tests a saved model against a reference, or ranks several, the most suspect first."""
    from peerward.lab.saved_adapters import audit_language_model, is_language_model
    from peerward.lab.saved_models import audit_against, audit_models

    is_language = is_language_model(models[0])
    if reference or is_language:
        if len(models) > 1:
            raise InputError("One model is tested against its reference. Run it once for each.")
        rest = task, assignments(changes or []), seed
        if reference and not is_language:
            result = audit_against(models[0], reference, *rest)
        else:
            result = audit_language_model(models[0], str(reference or "") or None, *rest)
        say(json.dumps(vars(result), indent=2) if as_json else str(result))
        raise typer.Exit(1 if result.finding else 0)
    rows = audit_models(models, task, assignments(changes or []), seed)
    if as_json:
        say(json.dumps(rows, indent=2, allow_nan=False))
        return
    print_table(list(rows[0]), [list(row.values()) for row in rows])
    if len(rows) < 3:
        say("The ranking compares models with each other, and needs at least three to mean much.")
