"""Messages between the parent and a worker."""

import socket
import struct
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import cloudpickle

HEADER = struct.Struct("!Q")  # the payload's length in bytes
POLL_SECONDS = 0.25


class Request(NamedTuple):
    """A call of a method of the worker's vector environment."""

    method: Literal["reset", "step", "call", "set_attr"]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Reply(NamedTuple):
    kind: Literal["result", "error", "heartbeat"]
    value: Any = None


class Channel:
    """Pickled messages over a socket. Raises ConnectionError once the peer has closed its socket.

    With `get_timeout`, raises TimeoutError after that many seconds without a byte transferred, even within a message.
    """

    def __init__(self, connection: socket.socket, get_timeout: Callable[[], float] | None = None) -> None:
        self.connection = connection
        self.get_timeout = get_timeout
        connection.settimeout(POLL_SECONDS if get_timeout else None)

    def send(self, message: object) -> None:
        payload = cloudpickle.dumps(message)
        self.transfer(self.connection.send, HEADER.pack(len(payload)) + payload)

    def receive(self) -> Any:
        header = bytearray(HEADER.size)
        self.transfer(self.connection.recv_into, header)
        payload = bytearray(HEADER.unpack(header)[0])
        self.transfer(self.connection.recv_into, payload)
        return cloudpickle.loads(payload)

    def transfer(self, operation: Callable[[memoryview], int], buffer: bytes | bytearray) -> None:
        remaining = memoryview(buffer)
        # Counting polls, not reading a clock, excludes the time for which this process was suspended.
        idle_poll_count = 0
        while remaining:
            try:
                byte_count = operation(remaining)
            except TimeoutError:
                idle_poll_count += 1
                if self.get_timeout and idle_poll_count * POLL_SECONDS >= self.get_timeout():
                    raise
                continue
            if byte_count == 0:
                raise ConnectionResetError("The peer closed the connection.")
            remaining = remaining[byte_count:]
            idle_poll_count = 0
