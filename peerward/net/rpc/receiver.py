"""Takes a message from a stream. Nothing in it is trusted until it is checked against a limit."""

import asyncio
from collections.abc import Callable
from typing import Any

import grpc
import xxhash

from peerward.core.refusal import Refused
from peerward.net.codec import Codec
from peerward.net.mailbox import Mailbox
from peerward.net.messages import Form
from peerward.net.peer_pb2 import Greeting, Header, Receipt
from peerward.net.rpc import wire
from peerward.net.rpc.agreement import Agreement


def _truncated(filled: int, size: int) -> Refused:
    detail = f"the stream broke off at {filled:,} of {size:,} bytes"
    return Refused("truncated", detail) if filled else wire.EndedEmpty(detail)


class Receiver:
    def __init__(self, agreement: Agreement, codec: Codec, mailbox: Mailbox) -> None:
        self._agreement, self._codec, self._mailbox = agreement, codec, mailbox
        self._receiving: set[int] = set()
        self._advanced = asyncio.Event()
        self._first_round = mailbox.round

    def advanced(self) -> None:
        """The node has opened a new round."""
        self._advanced.set()
        self._advanced = asyncio.Event()

    async def pull(self, node: int, greeting: Greeting, stream: Any) -> bool:
        """Asks a neighbour for one message. Returns whether one came and was used."""
        async with asyncio.timeout(self._mailbox.options.patience):
            await stream.write(greeting.SerializeToString())
        # The call is made anew now and then, in case a proxy has dropped it without a word.
        frame = await self.read(stream)
        if frame is None:
            return False
        try:
            header = wire.decoded(Header, frame, wire.MAX_FRAME)
            if header.sender != node:
                raise Refused("identity", f"node {node}'s address, and node {header.sender}'s id")
            self._agreement.check(header)
            receipt = await self.take(header, stream)
        except Refused as refusal:
            receipt = self.refused(node, refusal)
        await self.write(stream, receipt)
        await self.read(stream)  # The neighbour ends the call once it has read the receipt.
        return not receipt.refusal

    def refused(self, sender: int | None, refusal: Refused) -> Receipt:
        # Under a quorum a sender withdraws an offer for which it has a newer state, and its
        # cancellation can cross this node's first receipt.
        may_be_withdrawn = self._mailbox.options.quorum is not None
        if not (may_be_withdrawn and isinstance(refusal, wire.EndedEmpty)):
            self._mailbox.refuse(sender, refusal)
        return Receipt(refusal=refusal.reason, detail=refusal.detail)

    async def take(
        self, header: Header, stream: Any, permit: Callable[[], None] = lambda: None
    ) -> Receipt:
        """`permit` raises once the sender has been shut out, which may be in mid-stream."""
        sender, number = header.sender, header.round
        if sender in self._receiving:
            raise Refused("busy", "a second stream while the first is open")
        try:
            self._mailbox.screen(sender, number)
        except Refused as refusal:
            # After a restart at either end, the last message comes again. That is no trouble.
            is_repeat = header.repeat or number < self._first_round
            if is_repeat and refusal.reason in ("late", "replay"):
                return Receipt(refusal=refusal.reason, detail=refusal.detail)
            raise
        self._receiving.add(sender)
        try:
            if header.size and header.form == Form.STATE:
                self._codec.check_size(header.size)
            while not self._mailbox.has_room(sender, number):
                await self._advanced.wait()
            with self._mailbox.receiving():
                payload = await self._payload(header, stream, permit) if header.size else None
                permit()
                message = self._codec.message(sender, header, payload)
                self._mailbox.deliver(message)
                return Receipt()
            return Receipt(refusal="busy")
        except Refused as refusal:
            if refusal.reason not in (*wire.RETRYABLE, "revoked"):
                self._mailbox.give_up(sender, number)
            raise
        finally:
            self._receiving.discard(sender)

    async def _payload(self, header: Header, stream: Any, permit: Callable[[], None]) -> Any:
        self._codec.screen(header.sender, header)
        options, size = self._mailbox.options, header.size
        payload = self._codec.buffer(size)
        buffer = payload.numpy()
        checksum, filled = xxhash.xxh3_64(), 0
        try:
            await self.write(stream, Receipt())
            async with asyncio.timeout(options.patience + size / options.min_rate):
                while chunk := await self.read(stream):
                    permit()
                    end = filled + len(chunk)
                    if end > size:
                        raise Refused("oversized", f"more than the {size:,} bytes announced")
                    if end < size and len(chunk) < wire.MIN_CHUNK:
                        raise Refused("slow", f"a chunk under {wire.MIN_CHUNK:,} bytes")
                    buffer.data[filled:end] = chunk
                    checksum.update(chunk)
                    self._mailbox.count_received(len(chunk))
                    filled = end
        except asyncio.CancelledError:
            self.refused(header.sender, _truncated(filled, size))
            raise
        except TimeoutError:
            raise Refused("slow", f"under {options.min_rate:g} bytes a second") from None
        # A stream whose sender was killed usually ends without an error.
        if filled < size:
            raise _truncated(filled, size)
        if checksum.intdigest() != header.checksum:
            raise Refused("checksum", "the state does not match its checksum")
        return payload

    async def read(self, stream: Any) -> bytes | None:
        patience = self._mailbox.options.patience
        try:
            async with asyncio.timeout(patience):
                frame = await stream.read()
        except TimeoutError:
            raise Refused("slow", f"nothing came for {patience:g} s") from None
        return None if frame is grpc.aio.EOF else frame

    async def write(self, stream: Any, receipt: Receipt) -> None:
        """A caller that has gone, or that does not read, loses only its receipt."""
        try:
            async with asyncio.timeout(self._mailbox.options.patience):
                await stream.write(receipt.SerializeToString())
        except (TimeoutError, *wire.FAILURES):
            pass
