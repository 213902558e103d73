"""The one start-up of a node, which scripts, sites, torchrun ranks and the simulator all use."""

import hashlib
import os
from collections.abc import Callable, Mapping

from torch import nn

from peerward.core.events import Started
from peerward.core.state import Schema, checksum, shared_parameters
from peerward.defences.base import Rule, RuleOptions
from peerward.defences.classic.average import Alone
from peerward.defences.lookup import check_inputs, defenders_at_site, refuse_unmet
from peerward.net.codec import Codec
from peerward.net.mailbox import Mailbox
from peerward.net.messages import NetworkOptions
from peerward.net.site import Links
from peerward.net.transport import MemoryTransport, Transport
from peerward.net.waiting import startup_seconds
from peerward.peer.hook import Hook
from peerward.peer.memory import Memory
from peerward.peer.node import Node
from peerward.peer.participation import Participation
from peerward.peer.study import Study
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
    norm = spec.models.schema.length(memory.state.vector)
    store.note(Started(os.getpid(), spec.role, spec.neighbours, str(device), norm))
    if hook.saves_first_state and not last_finished:
        # A first checkpoint keeps the node's secret, and shows at once that the disk works.
        store.commit(lambda: memory.snapshot(counter, hook.state_dict()))
    else:
        store.flush()
    mailbox = Mailbox(spec.neighbours, spec.last_round + spec.closing_rounds, spec.network)
    mailbox.open(counter.next_message)
    mailbox.is_extension = store.had_finished and last_finished < spec.last_round
    codec = Codec(spec.models.schema, spec.network, spec.models.home, memory.wire.copies)
    study = _study(memory, store, mailbox) if spec.study else None
    transport = connect(codec, mailbox)
    if study:
        transport.share(study.site.board)
        study.site.start()
    return Node(memory, store, transport, hook, study)


def _study(memory: Memory, store: Store, mailbox: Mailbox) -> Study:
    spec, rule = memory.spec, memory.mixer.rule
    assert spec.study is not None
    # A hash of the secret lasts as long as the run folder, and tells nothing of the secret.
    hashed = hashlib.sha256(f"incarnation {memory.mixer.context.secret}".encode()).digest()
    incarnation = int.from_bytes(hashed[:8]) or 1
    site = Participation(spec, store, mailbox, incarnation, rule.options.name)
    is_linked = spec.study.is_site and not isinstance(rule, Alone)
    return Study(memory, store, mailbox, site, is_linked)


def without_classes_if_local(
    agreement: Mapping[str, str], model: nn.Module, schema: Schema
) -> dict[str, str]:
    """Sites that each keep their own last layer need not have the same classes."""
    names = [name for name, _ in model.named_parameters()]
    if names[-1] not in schema.personal:
        return dict(agreement)
    about_classes = ("class ", "the order of ", "task.classes")
    return {key: text for key, text in agreement.items() if not key.startswith(about_classes)}


def model_agreement(model: nn.Module, schema: Schema, network: NetworkOptions) -> dict[str, str]:
    """What two nodes must share for one's state to mean the same in the other's model."""
    return {
        "model": f"{schema.size} values, {schema.digest}",
        "model.frozen": checksum(shared_parameters(model, schema, trainable=False)),
        # A compact link is a feature that both ends announce. Any other link is exact.
        "network.wire": "exact" if network.wire == "compact" else network.wire,
        **meaning.of_model(model),
    }


def unlinked(node: int) -> Connect:
    """For a node without neighbours."""
    return lambda codec, mailbox: MemoryTransport(node, (), codec, {node: mailbox})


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
        if introduction := links.introduction:
            say(introduction)
        say(f"node {site.id} {place} ({security}), after round {done}")
        transport.connect(links.addresses, settle=min(_SETTLE_SECONDS, network.startup))
        return transport

    return connect
