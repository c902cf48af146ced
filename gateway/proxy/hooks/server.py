"""aiohttp's server, for clients that cannot be trusted and answers that we write."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, cast

from aiohttp import web
from aiohttp.http_exceptions import LineTooLong
from aiohttp.streams import EMPTY_PAYLOAD
from aiohttp.web_protocol import _ErrInfo

from gateway.proxy.hooks.flow import BUFFER, Unpaused

_KEEP_ALIVE = 620  # Above common load balancers' idle times, so that they close first.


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


class Connection(Unpaused, web.RequestHandler):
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
