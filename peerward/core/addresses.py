"""`host:port`, where the host is a name, an IPv4 address or a bracketed IPv6 address."""

import errno
import ipaddress
import re
import socket
import time
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field

from peerward.core.errors import InputError

# This stands for the address of a node that only dials out.
INBOUND = "inbound"
_ADDRESS = re.compile(r"(?:\[([0-9A-Fa-f:.]+(?:%[\w.-]+)?)\]|([\w.-]+)):(\d{1,5})", re.ASCII)


def split(address: str) -> tuple[str, int]:
    match = _ADDRESS.fullmatch(address.strip())
    if not match or not 0 < int(match[3]) < 65_536:
        raise ValueError(
            f"{address!r} is not an address. Write host:port, such as site-a.example.org:7400 "
            'or, in quotes, "[2001:db8::1]:7400"'
        )
    return match[1] or match[2], int(match[3])


def checked(address: str) -> str:
    split(address)
    return address.strip()


def _checked_or_inbound(address: str) -> str:
    return INBOUND if address.strip().lower() == INBOUND else checked(address)


def _checked_proxy(proxy: str) -> str:
    parts = urlsplit(proxy.strip() if "://" in proxy else f"http://{proxy.strip()}")
    if parts.scheme != "http" or not parts.hostname or not parts.port:
        raise ValueError("write it as http://host:port, or as http://user:password@host:port")
    return f"http://{parts.netloc}"


Address = Annotated[str, AfterValidator(checked)]
NeighbourAddress = Annotated[str, AfterValidator(_checked_or_inbound)]
Proxy = Annotated[str, AfterValidator(_checked_proxy)]
NodeId = Annotated[int, Field(ge=0, lt=1_000_000_000)]
MAX_NEIGHBOURS = 1000


def require_free(address: str, patience: float = 0.0) -> None:
    ends = time.monotonic() + patience
    while True:
        try:
            family, _, _, _, place = socket.getaddrinfo(*split(address), type=socket.SOCK_STREAM)[0]
            socket.create_server(place, family=family).close()
            return
        except OSError as error:
            if error.errno != errno.EADDRINUSE or time.monotonic() >= ends:
                raise InputError(
                    f"Cannot listen on {address}: {error.strerror}. Change 'listen'."
                ) from None
            time.sleep(0.1)


def is_loopback(address: str) -> bool:
    host, _ = split(address)
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def reachable(listen: str) -> str:
    """Where to call a server that listens on this address, from its own machine."""
    host, port = split(listen)
    return {"0.0.0.0": f"127.0.0.1:{port}", "::": f"[::1]:{port}"}.get(host, listen)
