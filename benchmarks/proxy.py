"""A loopback TCP proxy that stands for a network: it can be slow, silent or broken."""

from __future__ import annotations

import queue
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Self

from draftwire.address import Address


def _spawn(work: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=work, args=arguments, daemon=True).start()


def _hang_up(peer: socket.socket) -> None:
    with suppress(OSError):
        peer.shutdown(socket.SHUT_RDWR)


class Proxy:
    """Listens at `address` and forwards to `destination`, adding `round_trip` seconds of delay."""

    def __init__(self, destination: str, round_trip: float = 0.0) -> None:
        self._destination = Address.parse(destination)
        self._delay = round_trip / 2
        self._server = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._server.getsockname()[1]}"
        self._peers: set[socket.socket] = set()
        self._flowing = threading.Event()
        self._flowing.set()
        _spawn(self._accept)

    def silence(self) -> None:
        """Stops forwarding, and leaves the connections open."""
        self._flowing.clear()

    def reset(self) -> None:
        """Breaks every connection. New ones work."""
        for peer in list(self._peers):
            _hang_up(peer)
        self._flowing.set()

    def close(self) -> None:
        _hang_up(self._server)
        self._server.close()
        self.reset()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _accept(self) -> None:
        with suppress(OSError):  # the proxy was closed
            while True:
                near, _ = self._server.accept()
                try:
                    far = socket.create_connection((self._destination.host, self._destination.port))
                except OSError:
                    near.close()
                    continue
                self._peers |= {near, far}
                _spawn(self._forward, near, far)
                _spawn(self._forward, far, near)

    def _forward(self, source: socket.socket, sink: socket.socket) -> None:
        in_flight: queue.SimpleQueue[tuple[float, bytes]] = queue.SimpleQueue()

        def receive() -> None:
            with suppress(OSError):
                while data := source.recv(1 << 16):
                    in_flight.put((time.monotonic() + self._delay, data))
            in_flight.put((0, b""))

        _spawn(receive)
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while True:
                due, data = in_flight.get()
                self._flowing.wait()
                if not data:
                    break
                time.sleep(max(0.0, due - time.monotonic()))
                sink.sendall(data)
        _hang_up(sink)
        self._peers.discard(sink)
        sink.close()
