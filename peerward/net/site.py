"""One site's file: where its node listens, who its neighbours are, and what it trains."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from pydantic import Field

from peerward.core.addresses import (
    INBOUND,
    MAX_NEIGHBOURS,
    Address,
    NeighbourAddress,
    NodeId,
    Proxy,
    is_loopback,
)
from peerward.core.errors import InputError, brief, listed
from peerward.core.options import Options, Positive, parse
from peerward.core.settings import Tree, merged
from peerward.net.messages import NetworkOptions
from peerward.study import roster
from peerward.study.certificates import Credentials, load_credentials
from peerward.study.membership import Membership, names_in
from peerward.study.names import with_names
from peerward.study.site_keys import read_site_file, with_study
from peerward.study.study_file import read_study, roster_in

_DEADLINE = 600.0


def with_deadline(network: NetworkOptions) -> NetworkOptions:
    """A site's settings. Unlike an experiment, it cannot wait for ever on a neighbour that only
    claims to be working."""
    return network.model_copy(update={"deadline": network.deadline or _DEADLINE})


class Tls(Options):
    folder: Path


class Site(Options):
    id: NodeId
    listen: Address | None = None
    neighbours: dict[NodeId, NeighbourAddress] = Field(default={}, max_length=MAX_NEIGHBOURS)
    proxy: Proxy | None = None
    consortium: str | None = None
    roster: Path | None = None
    study: Path | None = None
    weights: dict[NodeId, Positive] = Field(default_factory=dict)
    out: Path
    tls: Tls | None = None
    plaintext: bool = False
    metrics: Address | None = None
    experiment: Path | None = None
    show_samples: bool = False

    def credentials(self) -> Credentials | None:
        """Never falls back to plain text by itself, except on loopback."""
        if self.tls and self.plaintext:
            raise InputError("'tls' and 'plaintext: true' are both set. Remove one.")
        if self.tls:
            return load_credentials(self.tls.folder, self.id)
        addresses = (self.listen, *self.neighbours.values())
        remote = [a for a in addresses if a and a != INBOUND and not is_loopback(a)]
        if remote and not self.plaintext:
            raise InputError(
                f"{listed(remote)} is not loopback, so certificates are needed. Make them with "
                "`peerward certs` and set tls.folder, or set 'plaintext: true' on a network that "
                "you trust."
            )
        return None

    def links(self, folder: Path, warn: Callable[[str], None]) -> "Links":
        """`folder` is the node's own, which holds the newest roster that it has seen."""
        credentials, membership, addresses = self.credentials(), None, self.neighbours
        if credentials and self.tls:
            if self.roster and not self.roster.is_file():
                raise InputError(f"The roster {self.roster} is no file. Check the path.")
            membership = Membership(
                self.id,
                credentials,
                self.consortium,
                watched=self.study or self.roster or self.tls.folder / roster.FILE,
                kept=folder / roster.FILE,
                keys=self.tls.folder,
                read_watched=roster_in if self.study else None,
            )
            membership.warn = warn
            membership.look_for_file()
            if reason := membership.exclusion():
                raise InputError(f"Node {self.id} {reason}. Ask the authority for a new one.")
            addresses = membership.roster.neighbours(self.id) if membership.roster else addresses
        if not addresses:
            raise InputError(
                "The site has no 'neighbours'. List one member's id and address, or put the "
                f"authority's {roster.FILE} in tls.folder."
            )
        inbound = [node for node, address in addresses.items() if address == INBOUND]
        if inbound and not self.listen:
            raise InputError(
                f"Node {self.id} has no 'listen' and node {listed(inbound)} is '{INBOUND}': both "
                "only dial out, so neither can reach the other. Give one of them 'listen'."
            )
        if self.weights and (absent := {self.id, *addresses} - self.weights.keys()):
            raise InputError(f"'weights' leaves out node {listed(sorted(absent))}. Add its size.")
        return Links(self, addresses, credentials, membership)


@dataclass(frozen=True)
class Links:
    """How a site reaches its neighbours, as it stands when the site starts."""

    site: Site
    addresses: dict[int, str]
    credentials: Credentials | None = None
    membership: Membership | None = None

    @property
    def neighbours(self) -> tuple[int, ...]:
        return tuple(sorted(self.addresses))

    @property
    def introduction(self) -> str | None:
        """What a site of a study is told at its start."""
        if not self.site.study:
            return None
        study = read_study(self.site.study)
        return (
            f"node {self.site.id} is one of the {len(study.roster.members)} sites of "
            f"{brief(study.name)}. The study's fingerprint is {study.fingerprint}"
        )

    def naming(self, say: Callable[[str], None]) -> Callable[[str], None]:
        """`say`, with the sites' names in place of their ids."""
        return lambda text: say(with_names(text, names_in(self.membership)))

    @property
    def has_roster(self) -> bool:
        """Whether a roster decides the neighbours, which may then change while the site runs."""
        return bool(self.site.consortium or (self.membership and self.membership.roster))


def load_site(path: Path, changes: Tree) -> tuple[Site, Tree]:
    """The site's own keys, and the rest, which are an experiment's."""
    tree = with_study(merged(read_site_file(path), changes, Path.cwd()))
    own = {key: tree.pop(key) for key in Site.model_fields if key in tree}
    return parse_site(own), tree


def parse_site(keys: Tree) -> Site:
    site = parse(Site, keys)
    if site.id in site.neighbours:
        raise InputError(f"Node {site.id} lists itself among its neighbours. Remove it there.")
    if (site.roster or site.consortium) and not site.tls:
        raise InputError("A roster is checked against the authority's certificate. Set tls.folder.")
    return site
