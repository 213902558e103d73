"""Swaps statuses among torchrun's ranks, through the store that they have in common."""

from contextlib import suppress

import torch.distributed as dist

from peerward.study.board import Board


def swap_through(store: dist.Store, world: int, board: Board) -> None:
    # The rank that hosts the store may have finished. The scores that were last read then stand.
    with suppress(dist.DistError):
        store.set(f"status {board.own.site}", board.own_line().decode())
        keys = (f"status {rank}" for rank in range(world))
        board.take(store.get(key) for key in keys if store.check([key]))
