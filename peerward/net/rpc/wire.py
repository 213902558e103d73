"""The constants of the wire protocol, its limits, and channels that keep to them."""

import asyncio
import os
from base64 import b64encode
from typing import Any, TypeVar
from urllib.parse import unquote_to_bytes, urlsplit

import grpc
from google.protobuf.message import DecodeError
from google.protobuf.message import Message as Proto

from peerward.core.refusal import Refused
from peerward.study.certificates import Credentials, node_name

PROTOCOL = 2
SERVICE = "peerward.v1.Peer"
CHUNK = 1 << 20
MIN_CHUNK = 4 << 10
MAX_FRAME = 4 << 20
MAX_GREETING = 16 << 10
# After one of these refusals, the same message may be offered again.
RETRYABLE = frozenset({"future", "busy", "flood", "truncated", "checksum", "slow", "copy", "run"})
# These features are announced only by a node that is set to use them.
COMPACT, QUORUM = "compact", "quorum"

SHARED_OPTIONS: list[tuple[str, Any]] = [
    # Pings keep an idle connection open through firewalls while nodes train. The server must
    # allow the client's rate, or it ends calls with too_many_pings.
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.keepalive_timeout_ms", 60_000),
    ("grpc.http2.ping_timeout_ms", 60_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 10_000),
    # Compression is off, so that a small frame cannot unpack into a large one.
    ("grpc.compression_enabled_algorithms_bitset", 1),
]
# These are for the end of a connection that receives states.
RECEIVING_OPTIONS: list[tuple[str, Any]] = [
    # A fixed window bounds what a stream can leave unread here. Left to grow, it passes 100 MB.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 8 << 20),
    ("grpc.http2.max_frame_size", CHUNK),
]
FAILURES = (grpc.RpcError, grpc.aio.BaseError, asyncio.InvalidStateError, DecodeError)
RETRY_SECONDS = 0.25
M = TypeVar("M", bound=Proto)


class EndedEmpty(Refused):
    """A stream that ended before its header, or before the first byte of its state."""

    def __init__(self, detail: str) -> None:
        super().__init__("truncated", detail)


def decoded(kind: type[M], frame: bytes | None, limit: int) -> M:
    if frame is None:
        raise EndedEmpty(f"no header, or one over {limit:,} bytes")
    if len(frame) > limit:
        raise Refused("oversized", f"a {kind.__name__} over {limit:,} bytes")
    try:
        return kind.FromString(frame)
    except DecodeError:
        raise Refused("malformed", f"the first frame is not a {kind.__name__}") from None


def _through(proxy: str) -> list[tuple[str, str]]:
    """The password goes in a header, since gRPC 1.66 skips a proxy whose password has an `@`."""
    # gRPC skips even a proxy that it is given for hosts in `no_proxy`, unless this is set.
    os.environ["no_grpc_proxy"] = ""  # noqa: SIM112
    user, _, host = urlsplit(proxy).netloc.rpartition("@")
    login = f"Proxy-Authorization:Basic {b64encode(unquote_to_bytes(user)).decode()}"
    headers = [("grpc.http_connect_headers", login)] if user else []
    return [("grpc.http_proxy", f"http://{host}"), *headers]


def open_channel(
    api: Any,
    address: str,
    node: int,
    credentials: Credentials | None,
    limit: int = MAX_GREETING,
    proxy: str | None = None,
) -> Any:
    """A channel of `grpc` or `grpc.aio`. Under TLS it opens only to the holder of that id."""
    options = [
        *SHARED_OPTIONS,
        *(RECEIVING_OPTIONS if limit > MAX_GREETING else ()),
        ("grpc.max_receive_message_length", limit),
        # The default back-off takes up to 18 s to notice that a peer is back.
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 500),
        ("grpc.dns_min_time_between_resolutions_ms", 1000),
        ("grpc.enable_retries", 0),
        *(_through(proxy) if proxy else [("grpc.enable_http_proxy", 0)]),
        ("grpc.use_local_subchannel_pool", 1),
        ("grpc.service_config_disable_resolution", 1),
    ]
    target = f"dns:///{address}"
    if credentials is None:
        return api.insecure_channel(target, options)
    secrets = grpc.ssl_channel_credentials(
        credentials.authority, credentials.key, credentials.certificate
    )
    return api.secure_channel(
        target, secrets, [*options, ("grpc.default_authority", node_name(node))]
    )
