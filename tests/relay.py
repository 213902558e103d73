"""A TCP relay on loopback, which can be slow or stop carrying anything."""

import socket
import threading
import time
from contextlib import suppress


class Relay:
    """A connection that was open during a partition never carries anything again, as when a
    firewall has forgotten it."""

    def __init__(self, port, rate=1e9, host="127.0.0.1", at="127.0.0.1"):
        self.cut, self.delay, self._era, self._far, self._rate = False, 0.0, 0, (host, port), rate
        self.server = socket.create_server((at, 0))
        self.address = f"{at}:{self.server.getsockname()[1]}"

    def start(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def partition(self, cut):
        self.cut, self._era = cut, self._era + 1

    def _accept(self):
        with suppress(OSError):
            while near := self.server.accept()[0]:
                try:
                    far = self._dial(near)
                except OSError:
                    near.close()
                    continue
                for ends in ((near, far), (far, near)):
                    threading.Thread(
                        target=self._carry, args=(*ends, self._era), daemon=True
                    ).start()

    def _dial(self, _near):
        return socket.create_connection(self._far)

    def _carry(self, source, sink, era):
        with suppress(OSError):
            while data := source.recv(16_384):
                if era == self._era and not self.cut:
                    time.sleep(self.delay + len(data) / self._rate)
                    sink.sendall(data)
        with suppress(OSError):
            if era == self._era and not self.cut:
                sink.shutdown(socket.SHUT_RDWR)


class Proxy(Relay):
    """An HTTP proxy that tunnels only to the given ports on loopback, and notes each request."""

    def __init__(self, ports):
        super().__init__(0)
        self._ports, self.requests = ports, []

    def _dial(self, near):
        request = b""
        while not request.endswith(b"\r\n\r\n") and (byte := near.recv(1)):
            request += byte
        self.requests.append(request.decode())
        for port in self._ports:
            if request.startswith(b"CONNECT 127.0.0.1:%d " % port):
                far = socket.create_connection(("127.0.0.1", port))
                near.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
                return far
        near.sendall(b"HTTP/1.1 403 Forbidden\r\n\r\n")
        raise OSError
