"""The ranks of one torchrun attempt finding each other."""

import os
import secrets
import socket
import time
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from ipaddress import ip_address

import torch.distributed as dist

from peerward.core.errors import InputError, RunError, listed

_THIS_HOST = ("localhost", "127.0.0.1", "::1")
_POLL = 0.02


def _under_torchrun() -> bool:
    return {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys()


@dataclass(frozen=True)
class Ranks:
    rank: int
    world: int
    local_rank: int
    local_world: int

    @classmethod
    def find(cls) -> "Ranks | None":
        """This process's place in a job that torchrun or the user's own code has started."""
        if _under_torchrun():
            return cls.from_environment()
        if dist.is_initialized():
            return cls(
                dist.get_rank(), dist.get_world_size(), dist.get_rank(), dist.get_world_size()
            )
        return None

    @classmethod
    def from_environment(cls) -> "Ranks":
        if not _under_torchrun():
            raise InputError(
                "`worker` runs under torchrun: "
                "torchrun --standalone --nproc-per-node 4 -m peerward worker FILE --out DIR"
            )
        rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        return cls(
            rank,
            world,
            int(os.environ.get("LOCAL_RANK", rank)),
            int(os.environ.get("LOCAL_WORLD_SIZE", world)),
        )


def _require_reachable_interface() -> None:
    """gloo listens on the address of the host's name, which on Debian is a loopback address."""
    if os.environ.get("GLOO_SOCKET_IFNAME") or os.environ["MASTER_ADDR"] in _THIS_HOST:
        return
    name = socket.gethostname()
    with suppress(OSError):
        if not ip_address(socket.gethostbyname(name)).is_loopback:
            return
    interfaces = listed(each for _, each in socket.if_nameindex() if each != "lo")
    raise InputError(
        f"This host's name, {name}, gives no address at which the other hosts can reach it. Set "
        f"GLOO_SOCKET_IFNAME to the interface that leads to them. It has {interfaces or 'none'}."
    )


class Rendezvous:
    """A store that holds this attempt's keys only.

    torchrun's own store outlives a restart, so a new rank would read its dead neighbours'
    addresses from it. The restart count cannot tell attempts apart, as each agent keeps its own.
    So each rank posts a fresh token, and rank 0 answers it with a fresh prefix.
    """

    def __init__(self, ranks: Ranks, timeout: float) -> None:
        self.ranks = ranks
        self._ends = time.monotonic() + timeout
        if ranks.world > ranks.local_world:
            _require_reachable_interface()
        if _under_torchrun():
            shared, _, _ = next(dist.rendezvous("env://", timeout=timedelta(seconds=timeout)))
        else:
            shared = dist.distributed_c10d._get_default_store()
        token = secrets.token_hex(8)
        attempt = self._host(shared, token) if ranks.rank == 0 else self._join(shared, token)
        self.store = dist.PrefixStore(f"peerward/{attempt}", shared)
        self._shared = shared

    @property
    def has_run(self) -> bool:
        """Whether an earlier attempt of this job got as far as making its run folder.

        The restart count would not do: torchrun also restarts ranks that refused to overwrite.
        """
        return self._shared.check(["peerward/running"])

    def mark_run(self) -> None:
        self._shared.set("peerward/running", "")

    def _host(self, shared: dist.Store, attempt: str) -> str:
        absent = set(range(1, self.ranks.world))
        while absent := {r for r in absent if not shared.check([f"peerward/{attempt}/in/{r}"])}:
            for rank in absent:
                if shared.check([f"peerward/hello/{rank}"]):
                    shared.set(
                        f"peerward/answer/{shared.get(f'peerward/hello/{rank}').decode()}", attempt
                    )
            self._pause(f"rank {listed(sorted(absent))}")
        return attempt

    def _join(self, shared: dist.Store, token: str) -> str:
        shared.set(f"peerward/hello/{self.ranks.rank}", token)
        while not shared.check([f"peerward/answer/{token}"]):
            self._pause("rank 0")
        attempt = shared.get(f"peerward/answer/{token}").decode()
        shared.set(f"peerward/{attempt}/in/{self.ranks.rank}", "")
        return attempt

    def _pause(self, awaited: str) -> None:
        if time.monotonic() > self._ends:
            raise RunError(f"Gave up waiting for {awaited} to start (network.startup).")
        time.sleep(_POLL)

    def gather(self, topic: str, value: str = "") -> list[str]:
        """Every rank's value, once all have given one."""
        self.store.set(f"{topic}/{self.ranks.rank}", value)
        return [self.store.get(f"{topic}/{rank}").decode() for rank in range(self.ranks.world)]
