"""One site's file: where its node listens, who its neighbours are, and what it trains."""

from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, Field

from peerward.core.errors import InputError, listed
from peerward.core.options import Options, parse
from peerward.core.settings import Tree, merged, read_yaml
from peerward.net.addresses import checked, is_loopback
from peerward.net.certificates import Credentials, load_credentials

# Unlike an experiment, a site cannot wait for ever on a peer that only claims to be working.
DEADLINE = 600.0
Address = Annotated[str, AfterValidator(checked)]
NodeId = Annotated[int, Field(ge=0, lt=1_000_000_000)]


class Tls(Options):
    folder: Path


class Site(Options):
    id: NodeId
    listen: Address
    neighbours: Annotated[dict[NodeId, Address], Field(min_length=1, max_length=1000)]
    out: Path
    tls: Tls | None = None
    plaintext: bool = False
    metrics: Address | None = None
    experiment: Path | None = None

    def credentials(self) -> Credentials | None:
        """Never falls back to plain text by itself, except on loopback."""
        if self.tls and self.plaintext:
            raise InputError("'tls' and 'plaintext: true' are both set. Remove one.")
        if self.tls:
            return load_credentials(self.tls.folder, self.id)
        remote = [a for a in (self.listen, *self.neighbours.values()) if not is_loopback(a)]
        if remote and not self.plaintext:
            raise InputError(
                f"{listed(remote)} is not loopback, so certificates are needed. Make them with "
                "`peerward certs` and set tls.folder, or set 'plaintext: true' on a network that "
                "you trust."
            )
        return None


def load_site(path: Path, changes: Tree) -> tuple[Site, Tree]:
    """The site's own keys, and the rest, which are an experiment's."""
    tree = merged(merged({}, read_yaml(path), path.parent), changes, Path.cwd())
    own = {key: tree.pop(key) for key in Site.model_fields if key in tree}
    own.setdefault("out", default_out(path))
    return parse_site(own), tree


def parse_site(keys: Tree) -> Site:
    site = parse(Site, keys)
    if site.id in site.neighbours:
        raise InputError(f"Node {site.id} lists itself among its neighbours. Remove it there.")
    return site


def default_out(path: Path) -> Path:
    return path.absolute().parent / f"{path.stem}-run"
