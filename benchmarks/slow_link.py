"""A TCP relay on loopback with the rate and the delay of a wide-area link."""

import asyncio
import socket
import time
from contextlib import suppress
from multiprocessing.connection import Connection

_READ = 16 << 10


class Line:
    """One direction between two sites. All connections share its rate."""

    def __init__(self, bytes_a_second: float, delay: float) -> None:
        self._rate, self._delay, self._free_at = bytes_a_second, delay, 0.0

    async def carry(self, source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
        in_flight: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue()

        async def deliver() -> None:
            with suppress(OSError):
                while (item := await in_flight.get())[1]:
                    await asyncio.sleep(item[0] - time.monotonic())
                    sink.write(item[1])
                    await sink.drain()
            sink.close()

        delivering = asyncio.create_task(deliver())
        with suppress(OSError):
            while data := await source.read(_READ):
                self._free_at = max(self._free_at, time.monotonic()) + len(data) / self._rate
                in_flight.put_nowait((self._free_at + self._delay, data))
                # Reading a little ahead keeps the line busy across a late timer.
                await asyncio.sleep(self._free_at - time.monotonic() - 0.02)
        in_flight.put_nowait((0.0, b""))
        await delivering


def relay(
    servers: list[socket.socket], ports: list[int], rate: float, delay: float, _: Connection
) -> None:
    """Whatever connects to `servers[n]` reaches site n of two, which listens on `ports[n]`."""
    toward = [Line(rate, delay), Line(rate, delay)]

    async def serve(site: int) -> None:
        async def join(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            with suppress(OSError):
                replies, requests = await asyncio.open_connection("127.0.0.1", ports[site])
                there, back = toward[site], toward[1 - site]
                await asyncio.gather(there.carry(reader, requests), back.carry(replies, writer))
            writer.close()

        await (await asyncio.start_server(join, sock=servers[site])).serve_forever()

    async def both() -> None:
        await asyncio.gather(serve(0), serve(1))

    asyncio.run(both())
