"""Framed messages over a blocking socket: from a rank to the server, or to another rank."""

import select
import socket
from collections.abc import Iterator
from typing import Any

import msgspec

from xpu_llm.ipc.messages import FRAME_HEADER, Message, frame, from_plain


class Channel:
    def __init__(self, connection: socket.socket, incoming: Any) -> None:
        """`incoming` is the union of the messages that may come."""
        self._socket = connection
        self._poll = select.poll()  # select() fails on the high descriptors of a busy server
        self._poll.register(connection, select.POLLIN)
        self._decoder: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(
            incoming, dec_hook=from_plain
        )

    def send(self, message: Message | bytes) -> None:
        self._socket.sendall(message if isinstance(message, bytes) else frame(message))

    def receive(self) -> Message:
        (length,) = FRAME_HEADER.unpack(self._read(FRAME_HEADER.size))
        return self._decoder.decode(self._read(length))

    def pending(self, wait: bool) -> Iterator[Message]:
        if wait:
            yield self.receive()
        while self._poll.poll(0):
            yield self.receive()

    def _read(self, length: int) -> bytearray:
        data = bytearray()
        while len(data) < length:
            if not (piece := self._socket.recv(length - len(data))):
                raise ConnectionResetError
            data += piece
        return data
