"""The receiving side. It trusts nothing in a call until it has checked it against a limit."""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

import grpc
import torch
import xxhash
from google.protobuf.message import DecodeError
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from peerward.core.errors import RunError
from peerward.core.state import State
from peerward.net.certificates import Credentials
from peerward.net.codec import Codec, ReceiveBuffer
from peerward.net.mailbox import Mailbox
from peerward.net.messages import Message
from peerward.net.peer_pb2 import Greeting, Header, Receipt
from peerward.net.refusal import Refused
from peerward.net.rpc import wire
from peerward.net.rpc.admission import Admission
from peerward.net.rpc.agreement import Agreement

M = TypeVar("M", Greeting, Header)
_OPTIONS = [
    *wire.SHARED_OPTIONS,
    ("grpc.max_receive_message_length", wire.MAX_FRAME),
    ("grpc.max_concurrent_streams", 8),
    # A fixed window bounds what a stream can leave unread here. Left to grow, it passes 100 MB.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 8 << 20),
    ("grpc.http2.max_frame_size", wire.CHUNK),
    ("grpc.server_handshake_timeout_ms", 20_000),
    # With port reuse, a second node on this port would silently take half of the calls.
    ("grpc.so_reuseport", 0),
]


class Server:
    """`greet` takes a neighbour's checked greeting, or None, and returns this node's."""

    def __init__(
        self,
        node: int,
        neighbours: tuple[int, ...],
        agreement: Agreement,
        codec: Codec,
        mailbox: Mailbox,
        greet: Callable[[Greeting | None], Greeting],
        credentials: Credentials | None,
    ) -> None:
        self._node, self._agreement, self._greet = node, agreement, greet
        self._codec, self._mailbox, self._credentials = codec, mailbox, credentials
        self._buffers = {other: ReceiveBuffer(codec.size) for other in neighbours}
        self._admission = Admission(neighbours, secure=credentials is not None)
        self._receiving: set[int] = set()
        self._advanced = asyncio.Event()

    async def start(self, address: str) -> int:
        handlers = {
            "Greet": grpc.unary_unary_rpc_method_handler(self._on_greet),
            "Push": grpc.stream_stream_rpc_method_handler(self._on_push),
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

    def advanced(self) -> None:
        """The node has opened a new round."""
        self._advanced.set()
        self._advanced = asyncio.Event()

    def _mutual_tls(self, own: Credentials) -> grpc.ServerCredentials:
        files = grpc.ssl_server_certificate_configuration(
            [(own.key, own.certificate)], own.authority
        )
        return grpc.dynamic_ssl_server_credentials(
            files, self._admission.handshake, require_client_authentication=True
        )

    async def _report_handshakes(self) -> None:
        refusal = Refused("tls", "a connection showed no certificate from this node's authority")
        while self._credentials:
            await asyncio.sleep(1)
            for _ in range(self._admission.failed_handshakes()):
                self._mailbox.refuse(None, refusal)

    def _admit(self, message: Greeting | Header, certified: int | None) -> None:
        sender = message.sender
        self._admission.charge(sender if certified is None else certified)
        if certified not in (None, sender):
            raise Refused("identity", f"node {certified}'s certificate, and node {sender}'s id")
        if sender not in self._buffers:
            raise Refused("stranger", f"node {sender} is not a neighbour of node {self._node}")
        self._agreement.check(message)

    async def _on_greet(self, request: bytes, context: Any) -> bytes:
        sender, greeting = None, None
        try:
            sender = certified = self._admission.certified(context)
            theirs = _decoded(Greeting, request, wire.MAX_GREETING)
            sender = theirs.sender if certified is None else certified
            self._admit(theirs, certified)
            greeting = theirs
        except Refused as refusal:
            self._mailbox.refuse(sender, refusal)
            # A neighbour with other settings is shown ours, so that it too can name the difference.
            if refusal.reason != "settings":
                await context.abort(grpc.StatusCode.PERMISSION_DENIED, str(refusal))
        return self._greet(greeting).SerializeToString()

    async def _on_push(self, _requests: object, context: Any) -> None:
        sender, receipt = None, Receipt()
        try:
            sender = certified = self._admission.certified(context)
            with self._admission.call(context.peer() if certified is None else certified):
                header = _decoded(Header, await self._read(context), wire.MAX_FRAME)
                sender = header.sender if certified is None else certified
                self._admit(header, certified)
                receipt = Receipt(refusal="busy")
                with self._mailbox.receiving():
                    await self._take(header, context)
                    receipt = Receipt()
            self._admission.charge(sender, -1)  # A message that was used is not part of a flood.
        except Refused as refusal:
            self._mailbox.refuse(sender, refusal)
            receipt = Receipt(refusal=refusal.reason, detail=refusal.detail)
        except asyncio.CancelledError:
            self._mailbox.refuse(sender, Refused("truncated", "the stream broke off"))
            raise
        await self._write(context, receipt)

    async def _take(self, header: Header, context: Any) -> None:
        sender, number = header.sender, header.round
        if sender in self._receiving:
            raise Refused("busy", "a second stream while the first is open")
        self._mailbox.screen(sender, number)
        self._receiving.add(sender)
        try:
            if header.size:
                self._codec.check_size(header.size)
            # The next round's state stays with its sender until this node has let go of the last.
            while self._mailbox.round < number:
                await self._advanced.wait()
            state = await self._state(header, context) if header.size else None
        except Refused as refusal:
            if refusal.reason not in wire.RETRYABLE:
                self._mailbox.give_up(sender, number)
            raise
        finally:
            self._receiving.discard(sender)
        evidence = tuple(header.evidence[: wire.MAX_EVIDENCE])
        self._mailbox.deliver(Message(sender, number, state, evidence))

    async def _state(self, header: Header, context: Any) -> State:
        await self._write(context, Receipt())
        options, size = self._mailbox.options, header.size
        buffer, checksum, filled = self._buffers[header.sender].take(), xxhash.xxh3_64(), 0
        try:
            async with asyncio.timeout(options.patience + size / options.min_rate):
                while (chunk := await self._read(context)) is not None:
                    end = filled + len(chunk)
                    if end > size or filled == size:
                        raise Refused("oversized", f"more than the {size:,} bytes announced")
                    if end < size and len(chunk) < wire.MIN_CHUNK:
                        raise Refused("slow", f"a chunk under {wire.MIN_CHUNK:,} bytes")
                    buffer.data[filled:end] = chunk
                    checksum.update(chunk)
                    filled = end
        except TimeoutError:
            raise Refused("slow", f"under {options.min_rate:g} bytes a second") from None
        # A stream whose sender was killed usually ends without an error.
        if filled < size:
            raise Refused("truncated", f"the stream ended at {filled:,} of {size:,} bytes")
        if checksum.intdigest() != header.checksum:
            raise Refused("checksum", "the state does not match its checksum")
        return self._codec.decode(torch.from_numpy(buffer))

    async def _read(self, context: Any) -> bytes | None:
        patience = self._mailbox.options.patience
        try:
            async with asyncio.timeout(patience):
                frame = await context.read()
        except TimeoutError:
            raise Refused("slow", f"nothing came for {patience:g} s") from None
        return None if frame is grpc.aio.EOF else frame

    async def _write(self, context: Any, receipt: Receipt) -> None:
        """A caller that has gone, or that does not read, loses only its receipt."""
        try:
            async with asyncio.timeout(self._mailbox.options.patience):
                await context.write(receipt.SerializeToString())
        except (TimeoutError, grpc.aio.BaseError, grpc.RpcError):
            pass


def _decoded(kind: type[M], frame: bytes | None, limit: int) -> M:
    if frame is None:
        raise Refused("truncated", f"no header, or one over {limit:,} bytes")
    if len(frame) > limit:
        raise Refused("oversized", f"a {kind.__name__} over {limit:,} bytes")
    try:
        return kind.FromString(frame)
    except DecodeError:
        raise Refused("malformed", f"the first frame is not a {kind.__name__}") from None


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
