"""Commands for running across machines."""

import json
import os
from pathlib import Path
from typing import Annotated

import typer

from peerward.cli.common import (
    File,
    Json,
    Out,
    Resume,
    Set,
    as_node,
    experiment_from,
    launching,
    print_table,
    say,
)
from peerward.core.errors import InputError, RunError, brief, listed
from peerward.core.files import require_empty
from peerward.core.settings import assignments

app = typer.Typer()
certs = typer.Typer(help="Makes an authority, certificates and rosters.", no_args_is_help=True)
app.add_typer(certs, name="certs")
Id = Annotated[int, typer.Option("--id", min=0, max=999_999_999, help="The node's id.")]
Days = Annotated[int, typer.Option(min=1, max=36_500, help="How long it is valid.")]
Consortium = Annotated[
    str | None, typer.Option(help="The one consortium in which the certificate serves.")
]


@app.command()
def node(file: File, changes: Set = None, resume: Resume = False) -> None:
    """Runs one site's node, from its own file or from its study file."""
    with as_node():
        from peerward.launch.site import run_site
        from peerward.net.site import load_site

        site, rest = load_site(file, assignments(changes or []))
        run_site(site, rest, resume, say)
        say(f"done: {site.out}")


@app.command()
def health(file: File, changes: Set = None) -> None:
    """Exits with 0 if the site's node answers its gRPC health check or, if it only dials out, has
    lately written its status."""
    from peerward.core.addresses import reachable
    from peerward.net.rpc.probe import check_health
    from peerward.net.site import load_site
    from peerward.runs.record import node_folder
    from peerward.study.heard_file import read_heard

    site, _ = load_site(file, assignments(changes or []))
    if site.listen is None:
        heard = read_heard(node_folder(site.out, site.id))
        if not (heard and heard.is_running):
            raise RunError(f"Node {site.id} is not running in {site.out}.")
    else:
        check_health(reachable(site.listen), site.id, site.credentials())
    say("serving")


@app.command()
def bundle(
    folder: Annotated[Path, typer.Argument(help="The site's run folder.")],
    out: Annotated[Path, typer.Option(help="The file to write, or a folder for it.")] = Path(),
    scores: Annotated[
        list[str] | None, typer.Option("--score", help="One of your own, as name=number.")
    ] = None,
) -> None:
    """Writes a site's scores and refusals for the others, with no model, secret or sample."""
    from peerward.runs.bundle import write_bundle

    say(str(write_bundle(folder, out, dict(map(_score, scores or [])))))


def _score(text: str) -> tuple[str, float]:
    name, _, value = text.rpartition("=")
    try:
        if name.strip():
            return name.strip(), float(value.strip().removesuffix("%"))
    except ValueError:
        pass
    raise InputError(f"--score {brief(text)} is not name=number, such as accuracy=91.5.")


@app.command()
def compose(file: File, out: Out, changes: Set = None) -> None:
    """Writes an experiment as a Docker Compose cluster, and as Kubernetes manifests."""
    from peerward.launch.compose import write_cluster

    nodes = write_cluster(experiment_from(file, changes), out)
    say(f"Wrote {nodes} services. Start them from {out} with: docker compose up --build")


@certs.command()
def authority(out: Out, days: Days = 3650) -> None:
    """Makes the authority. Its key signs nodes in, so keep it off them."""
    from peerward.study.certificates import make_authority

    make_authority(out, days)
    say(f"Wrote authority.pem and authority.key in {out}")


@certs.command()
def request(node: Id, out: Out, consortium: Consortium = None) -> None:
    """At a site: makes its key, which stays there, and a request to send for signing."""
    from peerward.study.certificates import REQUEST, make_request

    make_request(out, node, consortium)
    say(f"Send {out / REQUEST} to whoever holds the authority")


@certs.command()
def sign(
    csr: Annotated[Path, typer.Argument(help="The site's node.csr.")],
    node: Id,
    authority: Annotated[Path, typer.Option(help="The authority's folder.")],
    out: Out,
    days: Days = 365,
    consortium: Consortium = None,
) -> None:
    """Signs a site's request."""
    from peerward.study import certificates

    signed = certificates.sign(authority, csr, node, out, days, consortium)
    name = certificates.consortium_of(signed.subject)
    scope = f"the consortium {brief(name)}" if name else "any consortium of this authority"
    say(f"Signed node {node}, serial number {signed.serial_number:x}, for {scope}")
    say(f"Send node.pem and authority.pem from {out} to the site, to go beside its key")


@certs.command()
def roster(
    members: Annotated[Path, typer.Argument(help="Lists the consortium, members and edges.")],
    authority: Annotated[Path, typer.Option(help="The authority's folder.")],
    out: Annotated[Path, typer.Option(help="The file to write, or a folder for roster.json.")],
    days: Days = 90,
) -> None:
    """Signs the next roster, which adds, removes or revokes members of a running consortium."""
    from peerward.study.roster_signing import sign_roster

    signed = sign_roster(members, authority, out, days)
    if unknown := [serial for serial, node in signed.revoked.items() if node is None]:
        say(
            f"warning: {authority} has no record of the serial number {listed(unknown)}. If that "
            "is mistyped, the key that was meant still works."
        )
    say(
        f"Signed roster {signed.number}: {len(signed.members)} members, {len(signed.edges)} edges, "
        f"{len(signed.revoked)} revoked, until {signed.expires:%Y-%m-%d}. Put it at any one site, "
        "as roster.json in its tls.folder."
    )


@certs.command()
def cluster(
    nodes: Annotated[int, typer.Option(min=1, max=10_000)],
    out: Out,
    days: Days = 365,
    consortium: Consortium = None,
) -> None:
    """Makes an authority and every node's files at once, for nodes that you run yourself."""
    from peerward.study.certificates import make_cluster

    require_empty(out)
    make_cluster(out, nodes, days, consortium)
    say(f"Wrote authority/ and node-0/ to node-{nodes - 1}/ in {out}")


@app.command()
def bench(
    transports: Annotated[str, typer.Option(help="Of grpc, grpc-tls, gloo, nccl.")] = "grpc,gloo",
    sizes: Annotated[str, typer.Option(help="Sizes of a state.")] = "1MB,32MB",
    degrees: Annotated[str, typer.Option(help="Neighbours a node. Default: 1,3, or as fits.")] = "",
    repeats: Annotated[int, typer.Option(min=1, max=100_000)] = 30,
    device: str = "auto",
    plaintext: Annotated[
        bool, typer.Option("--plaintext", help="Allows grpc between hosts.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Measures the latency and throughput of swapping states, here or under torchrun."""
    ranked = "RANK" in os.environ
    with as_node(stopped_status=1) if ranked else launching():
        from peerward.launch.bench import cases, measure_here, measure_ranks
        from peerward.net.rendezvous import Ranks

        ranks = Ranks.from_environment() if ranked else None
        fitting = str(min(2, ranks.world - 1)) if ranks else "1,3"
        wanted = cases(transports, sizes, degrees or fitting, repeats, device)
        rows = list(measure_ranks(wanted, ranks, plaintext) if ranks else map(measure_here, wanted))
        if ranks and ranks.rank:
            return
        if as_json:
            say(json.dumps(rows, indent=2))
        else:
            print_table(list(rows[0]), [list(row.values()) for row in rows])
