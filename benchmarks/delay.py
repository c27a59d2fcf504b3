"""A loopback TCP proxy that adds a round trip."""

from __future__ import annotations

import queue
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress


def _spawn(work: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=work, args=arguments, daemon=True).start()


def _forward(source: socket.socket, sink: socket.socket, delay: float) -> None:
    in_flight: queue.SimpleQueue[tuple[float, bytes] | None] = queue.SimpleQueue()

    def receive() -> None:
        with suppress(OSError):
            while data := source.recv(1 << 16):
                in_flight.put((time.monotonic() + delay, data))
        in_flight.put(None)

    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    _spawn(receive)
    with suppress(OSError):
        for due, data in iter(in_flight.get, None):
            time.sleep(max(0.0, due - time.monotonic()))
            sink.sendall(data)
        sink.shutdown(socket.SHUT_RDWR)
    sink.close()


@contextmanager
def delayed(address: str, round_trip: float) -> Iterator[str]:
    """Gives an address that leads to `address`."""
    host, _, port = address.rpartition(":")

    def accept(server: socket.socket) -> None:
        with suppress(OSError):  # the proxy was closed
            while True:
                near, _ = server.accept()
                far = socket.create_connection((host, int(port)))
                _spawn(_forward, near, far, round_trip / 2)
                _spawn(_forward, far, near, round_trip / 2)

    with socket.create_server(("127.0.0.1", 0)) as server:
        _spawn(accept, server)
        try:
            yield f"127.0.0.1:{server.getsockname()[1]}"
        finally:
            server.shutdown(socket.SHUT_RDWR)
