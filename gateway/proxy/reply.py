"""Writes one answer to a client. Once the client is gone, every call does nothing."""

import socket
import struct
from http import HTTPStatus

from aiohttp import web

from gateway.proxy.hooks import flow

_REASONS = {status.value: status.phrase for status in HTTPStatus}


class Reply:
    """The head leaves with the first piece of the body, and the last piece waits for `end`.

    So a small answer is one packet, and no client holds a whole answer before its owner says so.
    """

    __slots__ = (
        "_connection", "_framing", "_held", "_left", "_patience", "_request",
        "ended", "keep_alive", "started", "status",
    )  # fmt: skip

    def __init__(self, request: web.BaseRequest, patience: float) -> None:
        self.status: int | None = None
        self.keep_alive = request.keep_alive
        self.started = False  # Some of it has left.
        self.ended = False
        self._request = request
        self._connection = request.protocol
        self._patience = patience
        self._held = b""
        self._left = 0
        self._framing = "length"

    @property
    def open(self) -> bool:
        return not self.ended and self._connection.connected

    def begin(self, status: int, headers: bytes, length: int | None, reason: str = "") -> None:
        """`headers` is a block without framing; `length` is None where it is not known."""
        if self.ended:
            return
        request = self._request
        modern = request.version >= (1, 1)
        self.status, self._framing, self._left = status, "length", length or 0
        if length is not None and status != 204:
            headers += b"Content-Length: %d\r\n" % length
        if status in (204, 304) or request.method == "HEAD":
            self._left = 0
        elif length is None and modern:
            self._framing = "chunked"
            headers += b"Transfer-Encoding: chunked\r\n"
        elif length is None:
            self._framing, self.keep_alive = "close", False
            self._reset_on_close(True)  # Even if this process is killed, a cut will show.
        if not request.content.is_eof():
            self.keep_alive = False
        if not self.keep_alive:
            headers += b"Connection: close\r\n"
        elif not modern:
            headers += b"Connection: keep-alive\r\n"
        phrase = (reason or _REASONS.get(status, "")).encode("utf-8", "surrogateescape")
        self._held = b"HTTP/1.1 %d %b\r\n%b\r\n" % (status, phrase, headers)

    def send(self, data: bytes) -> None:
        """Pass on a piece of the body, or with no data just the head."""
        if self._framing == "length":
            data = data[: self._left]
            self._left -= len(data)
            if not self._left:
                self._held += data
                return
        elif data and self._framing == "chunked":
            data = b"%x\r\n%b\r\n" % (len(data), data)
        self._write(data)

    async def write(self, data: bytes) -> None:
        self.send(data)
        if self._connection.writing_paused:
            await self.drain()

    async def drain(self) -> None:
        """Wait for the client to take what was sent, and drop one that has stopped reading."""
        try:
            await flow.drain(self._connection, self._patience)
        except OSError:
            self.abort()

    def end(self, data: bytes = b"") -> None:
        if self._framing == "chunked":
            self._write(b"%x\r\n%b\r\n0\r\n\r\n" % (len(data), data) if data else b"0\r\n\r\n")
        elif self._framing == "length":
            self._write(data[: self._left])
        else:
            self._write(data)
            self._reset_on_close(False)
        self.ended = True

    def abort(self) -> None:
        """Break the transfer, so that a part is never taken for the whole."""
        self.ended, self.keep_alive = True, False
        if transport := self._connection.transport:
            transport.abort()

    def _write(self, data: bytes) -> None:
        transport = self._connection.transport
        if transport and not self.ended and not transport.is_closing():
            self.started = True
            transport.write(self._held + data)
        self._held = b""

    def _reset_on_close(self, reset: bool) -> None:
        if (transport := self._connection.transport) and not transport.is_closing():
            linger = struct.pack("ii", reset, 0)
            transport.get_extra_info("socket").setsockopt(
                socket.SOL_SOCKET, socket.SO_LINGER, linger
            )
