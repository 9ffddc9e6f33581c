"""Messages over a socket: pickles go down to a worker, and only JSON comes back, since it may not be trusted."""

import json
import pickle
import socket
import struct
from typing import Any

MAX_REPLY_BYTES = 8 << 20
_LENGTH = struct.Struct("<Q")


def frame(payload: bytes) -> bytes:
    return _LENGTH.pack(len(payload)) + payload


def take_reply(buffer: bytearray) -> dict[str, Any] | None:
    """Removes the first reply from `buffer`, if all of it has come. Raises ValueError on anything else."""
    if len(buffer) < _LENGTH.size:
        return None
    end = _LENGTH.size + _LENGTH.unpack_from(buffer)[0]
    if end > MAX_REPLY_BYTES:
        raise ValueError("the reply is too long")
    if len(buffer) < end:
        return None
    reply = json.loads(buffer[_LENGTH.size : end])
    del buffer[:end]
    if not isinstance(reply, dict):
        raise ValueError("the reply is not an object")
    return reply


class Parent:
    """A worker's end of the channel."""

    def __init__(self, connection: socket.socket) -> None:
        self._send, self._read = connection.sendall, connection.makefile("rb").read
        self._encode, self._decode = json.JSONEncoder().encode, pickle.loads

    def receive(self) -> Any:
        header = self._read(_LENGTH.size)
        if len(header) < _LENGTH.size:
            raise EOFError
        return self._decode(self._read(_LENGTH.unpack(header)[0]))

    def send(self, **reply: Any) -> None:
        self._send(frame(self._encode(reply).encode()))
