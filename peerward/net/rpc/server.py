"""A node's gRPC server: it finds out who is calling, and lets in only whom it should."""

import asyncio
from functools import partial
from typing import Any, Protocol

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from peerward.core.errors import RunError
from peerward.core.refusal import Refused
from peerward.net.peer_pb2 import Greeting, Header, SignedRoster, Statuses
from peerward.net.rpc import link, proof, statuses, wire
from peerward.net.rpc.admission import Admission, Caller
from peerward.net.rpc.routes import Inbound
from peerward.study.board import Board
from peerward.study.certificates import Credentials

_OPTIONS = [
    *wire.SHARED_OPTIONS,
    *wire.RECEIVING_OPTIONS,
    ("grpc.max_receive_message_length", wire.MAX_FRAME),
    ("grpc.max_concurrent_streams", 8),
    ("grpc.server_handshake_timeout_ms", 20_000),
    # With port reuse, a second node on this port would silently take half of the calls.
    ("grpc.so_reuseport", 0),
]


class Node(link.Node, Protocol):
    """What a server needs of its node."""

    id: int
    neighbours: tuple[int, ...]
    credentials: Credentials | None
    board: Board | None

    def inbound(self, node: int) -> Inbound | None: ...
    def asked_for_statuses(self, node: int) -> None: ...


class Server:
    def __init__(self, node: Node) -> None:
        self._node, self._mailbox, self._credentials = node, node.mailbox, node.credentials
        self._admission = Admission(self._is_member, secure=node.credentials is not None)

    async def start(self, address: str) -> int:
        handlers = {
            "Greet": grpc.unary_unary_rpc_method_handler(self._on_greet),
            "Push": grpc.stream_stream_rpc_method_handler(self._on_push),
            "Pull": grpc.stream_stream_rpc_method_handler(self._on_pull),
            "SwapRosters": grpc.unary_unary_rpc_method_handler(self._on_rosters),
            "SwapStatuses": grpc.unary_unary_rpc_method_handler(self._on_statuses),
        }
        service = grpc.method_handlers_generic_handler(wire.SERVICE, handlers)
        self._server = grpc.aio.server(handlers=[service], options=_OPTIONS)
        status = _Health(self._admission)
        await status.set(wire.SERVICE, health_pb2.HealthCheckResponse.SERVING)
        health_pb2_grpc.add_HealthServicer_to_server(status, self._server)
        try:
            if self._credentials is None:
                port = self._server.add_insecure_port(address)
            else:
                port = self._server.add_secure_port(address, self._mutual_tls(self._credentials))
        except RuntimeError:
            raise RunError(f"Cannot listen on {address}.") from None
        await self._server.start()
        self._watcher = asyncio.create_task(self._report_handshakes())
        return port

    async def stop(self, grace: float) -> None:
        self._watcher.cancel()
        await self._server.stop(grace)

    def _mutual_tls(self, own: Credentials) -> grpc.ServerCredentials:
        files = grpc.ssl_server_certificate_configuration(
            [(own.key, own.certificate)], own.authority
        )
        return grpc.dynamic_ssl_server_credentials(
            files, self._admission.handshake, require_client_authentication=True
        )

    async def _report_handshakes(self) -> None:
        refusal = Refused(
            "tls", "a connection showed no certificate of this authority, as a probe does"
        )
        while self._credentials:
            await asyncio.sleep(1)
            for _ in range(self._admission.failed_handshakes()):
                self._mailbox.refuse(None, refusal)

    def _is_member(self, caller: Caller) -> bool:
        membership = self._node.membership
        if membership and (caller.serial in membership.revoked or self._is_foreign(caller)):
            return False
        roster = membership and membership.roster
        return caller.node in (roster.members if roster else self._node.neighbours)

    def _is_foreign(self, caller: Caller) -> bool:
        ours = self._node.membership and self._node.membership.consortium
        return bool(ours) and caller.consortium not in (None, ours)

    async def _open(self, context: Any, certified: Caller | None) -> None:
        """In plain text a call is charged later, once its first frame has named the caller."""
        if certified and self._credentials:
            self._admission.charge(certified)
            await proof.answer(context, certified.node, self._credentials)

    def _permit(self, caller: Caller, neighbours_only: bool = True) -> None:
        node, membership = caller.node, self._node.membership
        roster = membership and membership.roster
        if membership and caller.serial in membership.revoked:
            raise Refused("revoked", f"a roster revokes the certificate {caller.serial:x}")
        if membership and self._is_foreign(caller):
            raise proof.foreign(node, caller.consortium, self._node.id, membership.consortium)
        if roster and node not in roster.members:
            raise Refused("unlisted", f"node {node} is no member in roster {roster.number}")
        if neighbours_only and node not in self._node.neighbours:
            reason = "elsewhere" if roster else "stranger"
            raise Refused(reason, f"node {node} is not a neighbour of node {self._node.id}")

    def _admit(self, message: Greeting | Header, certified: Caller | None) -> Caller:
        caller = certified or Caller(message.sender)
        if not certified:
            self._admission.charge(caller)
        if caller.node != message.sender:
            ids = f"node {caller.node}'s certificate, and node {message.sender}'s id"
            raise Refused("identity", ids)
        self._permit(caller)
        self._node.agreement.check(message)
        return caller

    async def _on_greet(self, request: bytes, context: Any) -> bytes:
        sender = None
        try:
            certified = self._admission.certified(context)
            sender = certified and certified.node
            await self._open(context, certified)
            greeting = wire.decoded(Greeting, request, wire.MAX_GREETING)
            sender = certified.node if certified else greeting.sender
            self._admit(greeting, certified)
            self._node.learn(greeting)
            if route := self._node.inbound(sender):
                route.heard(request)
        except Refused as refusal:
            if refusal.reason == "consortium" and sender in self._node.neighbours:
                self._node.agreement.note_difference(sender, refusal.detail)
            if refusal.reason != "elsewhere":  # That is how a newcomer asks for the roster.
                self._mailbox.refuse(sender, refusal)
            # A neighbour with other settings is shown ours, so that it too can name the difference.
            if refusal.reason != "settings":
                await context.abort(grpc.StatusCode.PERMISSION_DENIED, str(refusal))
        return self._node.greeting(sender).SerializeToString()

    async def _on_push(self, _requests: object, context: Any) -> None:
        sender, receiver = None, self._node.receiver
        try:
            certified = self._admission.certified(context)
            sender = certified and certified.node
            await self._open(context, certified)
            with self._admission.call(certified or context.peer()):
                header = wire.decoded(Header, await receiver.read(context), wire.MAX_FRAME)
                sender = certified.node if certified else header.sender
                caller = self._admit(header, certified)
                receipt = await receiver.take(header, context, partial(self._permit, caller))
            self._admission.charge(caller, -1)  # A message that was used is not part of a flood.
        except Refused as refusal:
            receipt = receiver.refused(sender, refusal)
        await receiver.write(context, receipt)

    async def _on_pull(self, _requests: object, context: Any) -> None:
        sender = None
        try:
            certified = self._admission.certified(context)
            sender = certified and certified.node
            await self._open(context, certified)
            with self._admission.call(certified or context.peer()):
                frame = await self._node.receiver.read(context)
                greeting = wire.decoded(Greeting, frame, wire.MAX_GREETING)
                sender = certified.node if certified else greeting.sender
                caller = self._admit(greeting, certified)
                if not (route := self._node.inbound(sender)):
                    raise Refused("stranger", f"node {sender} is not listed as 'inbound'")
                if await route.serve(context):
                    self._admission.charge(caller, -1)
        except Refused as refusal:
            self._mailbox.refuse(sender, refusal)
            await context.abort(grpc.StatusCode.PERMISSION_DENIED, str(refusal))

    async def _on_rosters(self, request: bytes, context: Any) -> bytes:
        """Any certified node may show a roster, as a newcomer does. Only a member is shown one."""
        caller, membership = None, self._node.membership
        try:
            caller = self._admission.certified(context)
            await self._open(context, caller)
            if caller is None or membership is None:
                raise Refused("roster", "a roster, which this node cannot check")
            try:
                theirs = wire.decoded(SignedRoster, request, wire.MAX_FRAME).file
                membership.offer(theirs)
            except Refused as refusal:
                self._mailbox.refuse(caller.node, refusal)
            self._permit(caller, neighbours_only=False)
            return SignedRoster(file=membership.file).SerializeToString()
        except Refused as refusal:
            self._mailbox.refuse(caller and caller.node, refusal)
            return await context.abort(grpc.StatusCode.PERMISSION_DENIED, str(refusal))

    async def _on_statuses(self, request: bytes, context: Any) -> bytes:
        sender, board = None, self._node.board
        try:
            certified = self._admission.certified(context)
            sender = certified and certified.node
            await self._open(context, certified)
            theirs = wire.decoded(Statuses, request, statuses.MAX_BYTES)
            caller = certified or Caller(theirs.sender)
            sender = caller.node
            if not certified:
                self._admission.charge(caller)
            self._permit(caller)
            self._mailbox.run.check(sender, theirs.run, theirs.incarnation)
            if board is None:
                return await context.abort(grpc.StatusCode.UNAVAILABLE, "no statuses yet")
            reply, has_all = statuses.answer(board, sender, theirs)
            if has_all:
                self._node.asked_for_statuses(sender)
            return reply.SerializeToString()
        except Refused as refusal:
            self._mailbox.refuse(sender, refusal)
            return await context.abort(grpc.StatusCode.PERMISSION_DENIED, str(refusal))


class _Health(health.aio.HealthServicer):
    def __init__(self, gate: Admission) -> None:
        super().__init__()
        self._admission = gate

    async def Check(self, request: Any, context: Any) -> Any:
        self._admission.saw(context)
        return await super().Check(request, context)

    async def Watch(self, request: Any, context: Any) -> None:
        # The stock one keeps a record of every service name that it is asked about.
        await context.abort(grpc.StatusCode.UNIMPLEMENTED, "use Check")
