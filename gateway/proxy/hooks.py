"""The one module that touches aiohttp's private parts. Each hook undoes a default that bites."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, cast

import aiohttp
from aiohttp import http_writer, web
from aiohttp.base_protocol import BaseProtocol
from aiohttp.client_proto import ResponseHandler
from aiohttp.http_exceptions import LineTooLong
from aiohttp.streams import EMPTY_PAYLOAD
from aiohttp.web_protocol import _ErrInfo
from multidict import CIMultiDict
from yarl import URL

from gateway.proxy import headers

BUFFER = 64 * 1024
_KEEP_ALIVE = 620  # Above common load balancers' idle times, so that they close first.

# For an identity lookup. aiohttp's own would drop the bytes of a credential that are not UTF-8.
http_writer._serialize_headers = cast(Any, headers.head)


class _Written(web.StreamResponse):
    """Stands in for an answer that is already on the wire; aiohttp would add headers to it."""

    async def prepare(self, request: web.BaseRequest) -> None:
        pass

    async def write_eof(self, data: bytes = b"") -> None:
        pass


KEEP_OPEN, CLOSE = _Written(), _Written()
KEEP_OPEN._keep_alive, CLOSE._keep_alive = True, False


class Server(web.Server):
    """`web.Server`, with bounds on what clients that send nothing useful can hold."""

    def __init__(
        self,
        handler: Callable[[web.BaseRequest], Awaitable[web.StreamResponse]],
        malformed: Callable[[web.BaseRequest, int], None],
        *,
        header_size: int,
        first_head: float,
        connections: int,
    ) -> None:
        super().__init__(handler)
        self.malformed = malformed
        self.header_size = header_size
        self.first_head = first_head
        self._most_connections = connections

    def __call__(self) -> "Connection":
        if len(self._connections) >= self._most_connections:
            idle = (it for it in self._connections.items() if not it[0]._request_in_progress)
            if oldest := next(idle, None):
                del self._connections[oldest[0]]
                oldest[1].abort()
        return Connection(self)

    def _make_request(
        self, message: Any, payload: Any, protocol: Any, writer: Any, task: Any
    ) -> web.BaseRequest:
        if transport := self._connections.pop(protocol, None):  # Now the last to be evicted.
            self._connections[protocol] = transport
        # The target is only ever used raw, and aiohttp would fail on a URL that it dislikes.
        if message.url.absolute:
            message = message._replace(url=message.url.relative())
        return web.BaseRequest(message, payload, protocol, writer, task, self._loop)


class _Unpaused(BaseProtocol):
    """aiohttp runs its parser again after every read, though only a pause can leave it work."""

    _has_paused = False

    def pause_reading(self) -> None:
        self._has_paused = True
        super().pause_reading()

    def resume_reading(self, resume_parser: bool = True) -> None:
        if self._has_paused:
            super().resume_reading(resume_parser)


class Connection(_Unpaused, web.RequestHandler):
    """A client's connection."""

    def __init__(self, server: Server) -> None:
        super().__init__(
            server,
            loop=asyncio.get_running_loop(),
            access_log=cast(Any, None),
            auto_decompress=False,
            keepalive_timeout=_KEEP_ALIVE,
            max_line_size=server.header_size,
            max_field_size=server.header_size,
            max_headers=256,
            read_bufsize=BUFFER,
        )
        self.on_lost: Callable[[], object] | None = None
        self._server = server
        self._head_size = 0
        self._first_head = self._loop.call_later(server.first_head, self._close_if_silent)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._messages or self._request_in_progress:
            self._head_size = 0
            # After a malformed chunk, the request that it belongs to would go on waiting.
            if self._messages and self._messages[0][0].__class__ is _ErrInfo:
                self._fail_body()
        elif self._waiter and not self._waiter.done():
            # aiohttp bounds each line of an unfinished head, but not their sum.
            self._head_size += len(data)
            if self._head_size > self._server.header_size:
                error = _ErrInfo(status=431, exc=ValueError(), message="")
                self._messages.append((error, EMPTY_PAYLOAD))
                self._waiter.set_result(None)

    def connection_lost(self, exc: BaseException | None) -> None:
        super().connection_lost(exc)
        self._first_head.cancel()
        if self.on_lost:
            self.on_lost()

    def handle_error(
        self,
        request: web.BaseRequest,
        status: int = 500,
        exc: BaseException | None = None,
        message: str | None = None,
    ) -> web.StreamResponse:
        """aiohttp would echo and log the bad line, which may be a credential."""
        too_large = isinstance(exc, LineTooLong) or "Too many headers" in (message or "")
        self._server.malformed(request, 431 if too_large else status)
        return CLOSE

    def _fail_body(self) -> None:
        if self._current_request and not self._current_request.content.is_eof():
            self._current_request.content.set_exception(web.RequestPayloadError())

    def _close_if_silent(self) -> None:
        if not self._request_count:
            self.force_close()


async def drain(protocol: BaseProtocol, patience: float) -> None:
    """Wait for the peer to take what was written. Raises OSError if it is gone or takes nothing."""
    while protocol.transport and protocol.writing_paused:
        unsent = protocol.transport.get_write_buffer_size()
        try:
            async with asyncio.timeout(patience):
                await protocol._drain_helper()
        except TimeoutError:
            protocol._drain_waiter = None
            if protocol.transport and protocol.transport.get_write_buffer_size() >= unsent:
                raise


class _Tunnel:
    """Takes the place of a WebSocket parser, and passes bytes on unread."""

    def __init__(self, protocol: BaseProtocol) -> None:
        self.reader = aiohttp.StreamReader(protocol, BUFFER, loop=asyncio.get_running_loop())
        self.feed_eof = self.reader.feed_eof

    def feed_data(self, data: bytes) -> tuple[bool, bytes]:
        self.reader.feed_data(data)
        return False, b""


def upgraded_bytes(protocol: Connection | ResponseHandler) -> aiohttp.StreamReader:
    """What the other end sends after a 101, with back-pressure."""
    tunnel = _Tunnel(protocol)
    if isinstance(protocol, Connection):
        protocol.set_parser(cast(Any, tunnel))
    else:
        protocol.set_parser(tunnel, cast(Any, None))
    if not protocol.connected:
        tunnel.feed_eof()
    return tunnel.reader


class _Request(aiohttp.ClientRequest):
    """Sends its `data` as it is: bytes, and then any stream, in chunks if it is `chunked`.

    aiohttp's own adds and merges headers, rewrites the target, and starts a task for every body.
    """

    proxy = proxy_auth = proxy_headers = server_hostname = None
    headers = CIMultiDict[str]()
    _ssl = True

    def __init__(self, method: str, url: URL, **given: Any) -> None:
        self.method, self.url, self.original_url = method, url, url
        self._given = given

    async def send(self, conn: aiohttp.connector.Connection) -> aiohttp.ClientResponse:
        given, task = self._given, None
        first, stream = given["data"]
        writer = http_writer.StreamWriter(cast(BaseProtocol, conn.protocol), given["loop"])
        writer._write(first)
        if stream:
            writer.chunked, self._body = given["chunked"], aiohttp.AsyncIterablePayload(stream)
            task = asyncio.create_task(self.write_bytes(writer, conn))
            task.add_done_callback(partial(_close_if_cancelled, conn))
        return aiohttp.ClientResponse(
            self.method, self.url, writer=task, continue100=None, timer=given["timer"],
            request_info=self.request_info, traces=[], loop=given["loop"],
            session=given["session"], stream_writer=writer,
        )  # fmt: skip


def _close_if_cancelled(conn: aiohttp.connector.Connection, upload: "asyncio.Task[None]") -> None:
    """Or the next request on it would become the missing body. aiohttp sees to this itself,
    unless an early answer cancels the upload before its first step."""
    if upload.cancelled():
        conn.close()


class _ResponseHandler(_Unpaused, ResponseHandler):
    """A connection to the upstream."""

    def is_connected(self) -> bool:
        # Bytes that came while it was idle would become the next caller's answer.
        return super().is_connected() and not self.should_close

    def connection_lost(self, exc: BaseException | None) -> None:
        # An upstream that refuses an upload resets it, and its answer may not have been read yet.
        if exc and self.transport and not self.transport.get_extra_info("sslcontext"):
            with suppress(OSError, AttributeError):
                unread = os.read(self.transport.get_extra_info("socket").fileno(), BUFFER)
                self.data_received(unread)
        # After a reset, a body that ends with the connection would look whole. After a malformed
        # chunk, its reader would wait for ever.
        if (exc or self.exception()) and self._payload and not self._payload.is_eof():
            self._payload.set_exception(aiohttp.ClientPayloadError("the body is incomplete"))
        super().connection_lost(exc)


def faithful_session(connector: aiohttp.BaseConnector, **options: Any) -> aiohttp.ClientSession:
    """A session that sends each request once, as it is."""
    connector._factory = cast(Any, partial(_ResponseHandler, asyncio.get_running_loop()))
    session = aiohttp.ClientSession(
        connector=connector,
        request_class=_Request,
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
        read_bufsize=BUFFER,
        **options,
    )
    session._retry_connection = False  # It would resend PUT and DELETE.
    return session
