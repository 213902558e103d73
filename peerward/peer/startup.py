"""The one start-up of a node, which scripts, sites, torchrun ranks and the simulator all use."""

import os
from collections.abc import Callable, Mapping

from torch import nn

from peerward.core.events import Started
from peerward.core.state import Schema, checksum
from peerward.defences.base import Rule, RuleOptions
from peerward.defences.lookup import check_inputs, defenders_at_site, refuse_unmet
from peerward.net.codec import Codec
from peerward.net.mailbox import Mailbox
from peerward.net.messages import NetworkOptions
from peerward.net.site import Links
from peerward.net.transport import Transport
from peerward.net.waiting import startup_seconds
from peerward.peer.hook import Hook
from peerward.peer.memory import Memory
from peerward.peer.node import Node
from peerward.runs.store import Store
from peerward.tasks import meaning

# This makes the transport, which is all that differs between the ways of starting a node.
Connect = Callable[[Codec, Mailbox], Transport]
# A site waits this long at its start to learn how far its neighbours have come.
_SETTLE_SECONDS = 3.0


def check_defence(
    rule: type[Rule], defence: RuleOptions, node: int, neighbours: tuple[int, ...]
) -> tuple[frozenset[int], list[str]]:
    """Which of a site and its neighbours audit, and warnings. Raises if the rule cannot work with
    so few neighbours."""
    unmet, warnings = check_inputs(rule, defence, {len(neighbours) + 1: {node}})
    refuse_unmet(defence, unmet)
    return defenders_at_site(rule, defence, [node, *neighbours]), unmet + warnings


def start_node(memory: Memory, store: Store, connect: Connect, hook: Hook) -> Node:
    """Opens the node's folder where its memory left off, and links it to its neighbours."""
    spec, counter = memory.spec, memory.counter
    device, last_finished = spec.models.device, counter.finished.round
    store.begin(last_finished, spec.description)
    for change in memory.changes:
        store.note(change)
    store.note(Started(os.getpid(), spec.role, spec.neighbours, str(device)))
    if hook.saves_first_state and not last_finished:
        # A first checkpoint keeps the node's secret, and shows at once that the disk works.
        store.commit(lambda: memory.snapshot(counter, hook.state_dict()))
    else:
        store.flush()
    mailbox = Mailbox(spec.neighbours, spec.last_round + spec.closing_rounds, spec.network)
    mailbox.open(counter.next_message)
    mailbox.is_extension = store.had_finished and last_finished < spec.last_round
    codec = Codec(spec.models.schema, spec.network, device, memory.wire.copies)
    return Node(memory, store, connect(codec, mailbox), hook)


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
        is_back = done > 0 and not mailbox.is_extension
        mailbox.allow_startup(startup_seconds(network, is_back))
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
