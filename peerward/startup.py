"""The one start-up of a peer, which scripts, sites, torchrun ranks and the simulator all use."""

import os
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from torch import nn

from peerward.core.state import Schema, checksum
from peerward.net.codec import Codec
from peerward.net.mailbox import Mailbox
from peerward.net.messages import NetworkOptions
from peerward.net.site import Links
from peerward.net.transport import Transport
from peerward.peer import Peer, PeerSpec
from peerward.runs.store import Store
from peerward.tasks import meaning

P = TypeVar("P", bound=Peer)
# This makes the transport, which is all that differs between the ways of starting a peer.
Connect = Callable[[Codec, Mailbox], Transport]
# A site waits this long at its start to learn how far its neighbours have come.
_SETTLE_SECONDS = 3.0


def start_peer(
    spec: PeerSpec,
    store: Store,
    connect: Connect,
    make: Callable[[PeerSpec, Store, dict[str, Any] | None], P],
) -> P:
    """The peer as its folder last knew it, or a new one, linked to its neighbours."""
    device = spec.models.device
    peer = make(spec, store, store.saved(device))
    store.begin(peer.round, spec.description)
    facts = {"role": spec.role, "neighbours": spec.neighbours, "device": str(device)}
    store.note("start", pid=os.getpid(), **facts)
    peer.record_start()
    mailbox = Mailbox(spec.neighbours, spec.last_round + spec.closing_rounds, spec.network)
    mailbox.open(peer.next_message)
    mailbox.is_extension = store.had_finished and peer.round < spec.last_round
    peer.transport = connect(Codec(spec.models.schema, spec.network, device, peer.copies), mailbox)
    return peer


def model_agreement(model: nn.Module, schema: Schema, network: NetworkOptions) -> dict[str, str]:
    """What two nodes must share for one's state to mean the same in the other's model."""
    return {
        "model": f"{schema.size} values, {schema.digest}",
        "model.frozen": checksum(p for p in model.parameters() if not p.requires_grad),
        # A compact link is a feature that both ends announce. Any other link is exact.
        "network.wire": "exact" if network.wire == "compact" else network.wire,
        **meaning.of_model(model),
    }


def connect_site(
    links: Links,
    settings: Mapping[str, str],
    say: Callable[[str], None],
    first_model: str | None = None,
) -> Connect:
    """Links a site over gRPC. `first_model` counts only if the site has finished no round."""

    def connect(codec: Codec, mailbox: Mailbox) -> Transport:
        from peerward.net.rpc.transport import GrpcTransport

        done, network = mailbox.round - 1, mailbox.options
        # The neighbours of a resumed site have been up before, and may have finished since.
        is_back = done and not mailbox.is_extension
        mailbox.allow_startup(
            min(network.startup, network.patience) if is_back else network.startup
        )
        site, first = links.site, None if done else first_model
        transport = GrpcTransport(
            site.id,
            links.neighbours,
            codec,
            mailbox,
            settings,
            links.credentials,
            first,
            links.membership,
            site.proxy,
        )
        if site.listen:
            transport.listen(site.listen)
        place = f"listens on {site.listen}" if site.listen else "only dials out"
        security = "mutual TLS" if links.credentials else "plain text"
        say(f"node {site.id} {place} ({security}), after round {done}")
        transport.connect(links.addresses, settle=min(_SETTLE_SECONDS, network.startup))
        return transport

    return connect
