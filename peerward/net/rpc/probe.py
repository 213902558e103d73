"""Asks a node's health service how it is. Light enough for a container's health check."""

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from peerward.core.errors import RunError
from peerward.net.rpc import wire
from peerward.study.certificates import Credentials


def check_health(address: str, node: int, credentials: Credentials | None) -> None:
    with wire.open_channel(grpc, address, node, credentials) as channel:
        try:
            request = health_pb2.HealthCheckRequest(service=wire.SERVICE)
            reply = health_pb2_grpc.HealthStub(channel).Check(request, timeout=5)
        except grpc.RpcError as error:
            raise RunError(f"Node {node} does not answer at {address}: {error.details()}") from None
    if reply.status != health_pb2.HealthCheckResponse.SERVING:
        raise RunError(f"Node {node} at {address} is not serving.")
