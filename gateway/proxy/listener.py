"""Serves one socket: each request becomes an `Exchange`, and gets exactly one answer."""

import asyncio
import socket
from collections.abc import Awaitable, Callable

from aiohttp import web

from gateway import logs
from gateway.errors import Code, Problem
from gateway.proxy.exchange import Exchange, Port, malformed
from gateway.proxy.hooks import flow, server

BACKLOG = 4096
_NOTSENT_LOWAT = getattr(socket, "TCP_NOTSENT_LOWAT", 25)  # conda's Linux builds lack the name.


class Listener:
    def __init__(
        self, handle: Callable[[Exchange], Awaitable[None]], port: Port, connections: int
    ) -> None:
        self._handle = handle
        self._port = port
        self._server = server.Server(
            self._serve,
            self._refuse_malformed,
            header_size=port.limits.header_size,
            first_head=port.limits.idle_upload,
            connections=connections,
        )

    async def start(self, sock: socket.socket) -> None:
        # Or the kernel holds megabytes for a client, and a slow one looks like one that stopped.
        sock.setsockopt(socket.IPPROTO_TCP, _NOTSENT_LOWAT, 2 * flow.BUFFER)
        loop = asyncio.get_running_loop()
        self._accepting = await loop.create_server(self._server, sock=sock, backlog=BACKLOG)

    async def drain(self) -> None:
        """Stop accepting, and wait until no request is in flight and every answer has left."""
        self._port.draining = True
        self._accepting.close()
        # aiohttp's own shutdown would stop reading, and so stall uploads that are under way.
        while True:
            await asyncio.sleep(0.05)
            transports = (connection.transport for connection in self._server.connections)
            if not self._port.in_flight and not any(
                transport and transport.get_write_buffer_size() for transport in transports
            ):
                return

    def close(self) -> None:
        self._accepting.close()
        for connection in self._server.connections:
            connection.force_close()

    async def _serve(self, request: web.BaseRequest) -> web.StreamResponse:
        exchange = Exchange(request, self._port)
        self._port.in_flight += 1
        try:
            await self._handle(exchange)
        except Problem as problem:
            exchange.refuse(problem)
        except Exception as error:
            logs.crash("request failed", error, request_id=exchange.request_id)
            detail = "This is a fault in the gateway. Its log has more under this request id."
            exchange.refuse(Problem(Code.INTERNAL_ERROR, detail))
        finally:
            self._port.in_flight -= 1
            exchange.connection.on_lost = None
            exchange.body.close()
            exchange.report()
        if exchange.connection.writing_paused:
            await exchange.reply.drain()
        return server.KEEP_OPEN if exchange.reply.keep_alive else server.CLOSE

    def _refuse_malformed(self, request: web.BaseRequest, status: int) -> None:
        exchange = Exchange(request, self._port)
        exchange.refuse(malformed(status, self._port.limits))
        exchange.report()
