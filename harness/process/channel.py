"""Sends messages over a socket. Pickles go down to a worker, and only JSON comes back, as it is not trusted."""

import pickle
import socket
import struct
from dataclasses import dataclass
from typing import Any

from harness.process import codec

MAX_REPLY_BYTES = 8 << 20
_LENGTH = struct.Struct("<Q")


@dataclass
class Started:
    """Tells a worker's owner that the keeper has forked it."""

    pid: int


@dataclass
class Ended(Exception):
    """The worker is gone. `code` is its exit status, or minus its signal; `limit` is the one it broke, if any."""

    code: int | None = None
    limit: str | None = None
    output: str = ""


def frame(payload: bytes) -> bytes:
    return _LENGTH.pack(len(payload)) + payload


def frame_reply(reply: object) -> bytes:
    return frame(codec.encode(reply).encode())


def take_reply(buffer: bytearray, kind: Any) -> Any:
    """Removes the first reply from `buffer` if all of it has come. Raises ValueError if it is not of this `kind`."""
    if len(buffer) < _LENGTH.size:
        return None
    end = _LENGTH.size + _LENGTH.unpack_from(buffer)[0]
    if end > MAX_REPLY_BYTES:
        raise ValueError("the reply is too long")
    if len(buffer) < end:
        return None
    reply = codec.decode(buffer[_LENGTH.size : end], kind)
    del buffer[:end]
    return reply


class Parent:
    """A worker talks to the process that started it through this end of the channel."""

    def __init__(self, connection: socket.socket) -> None:
        self._send, self._read = connection.sendall, connection.makefile("rb").read
        self._decode = pickle.loads

    def receive(self) -> Any:
        header = self._read(_LENGTH.size)
        if len(header) < _LENGTH.size:
            raise EOFError
        return self._decode(self._read(_LENGTH.unpack(header)[0]))

    def send(self, reply: object) -> None:
        """Sends a dataclass, or a list of them."""
        self._send(frame_reply(reply))
