"""One round's message in each form that a link may need. All links share it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import xxhash

from peerward.net.codec import Codec
from peerward.net.messages import Form, Message
from peerward.net.peer_pb2 import Header


@dataclass(frozen=True, eq=False)
class Frames:
    """One form of a message, ready to send. `size` is the bytes of its payload."""

    header: bytes
    payload: np.ndarray | None
    size: int
    is_copy: bool


class Outgoing:
    """A form is encoded when the first link asks for it."""

    def __init__(self, message: Message, header: Header, codec: Codec) -> None:
        self.change, self._message, self._header, self._codec = (
            message.change,
            message,
            header,
            codec,
        )

    @cached_property
    def plain(self) -> Frames:
        state = self._message.state
        return self._frames(self._codec.encode(state).cpu().numpy()) if state else self.empty

    @cached_property
    def empty(self) -> Frames:
        return self._frames(None)

    @cached_property
    def compact(self) -> Frames:
        assert self.change is not None
        if self.change.payload is None:
            return self.copy
        return self._frames(self.change.payload, Form.CHANGE, self.change.base)

    @cached_property
    def copy(self) -> Frames:
        assert self.change is not None
        return self._frames(self.change.whole, Form.COPY)

    def _frames(self, payload: np.ndarray | None, form: int = Form.STATE, base: int = 0) -> Frames:
        header = Header(form=form, base=base)
        header.MergeFrom(self._header)
        if payload is not None:
            header.size, header.checksum = len(payload), xxhash.xxh3_64_intdigest(payload.data)
        return Frames(header.SerializeToString(), payload, header.size, form == Form.COPY)
