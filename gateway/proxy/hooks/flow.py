"""Back-pressure and tunnels, on either kind of connection."""

import asyncio
from typing import Any, cast

import aiohttp
from aiohttp import web
from aiohttp.base_protocol import BaseProtocol
from aiohttp.client_proto import ResponseHandler

BUFFER = 64 * 1024


class Unpaused(BaseProtocol):
    """aiohttp runs its parser again after every read, though only a pause can leave it work."""

    _has_paused = False

    def pause_reading(self) -> None:
        self._has_paused = True
        super().pause_reading()

    def resume_reading(self, resume_parser: bool = True) -> None:
        if self._has_paused:
            super().resume_reading(resume_parser)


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


def upgraded_bytes(protocol: web.RequestHandler | ResponseHandler) -> aiohttp.StreamReader:
    """What the other end sends after a 101, with back-pressure."""
    tunnel = _Tunnel(protocol)
    if isinstance(protocol, web.RequestHandler):
        protocol.set_parser(cast(Any, tunnel))
    else:
        protocol.set_parser(tunnel, cast(Any, None))
    if not protocol.connected:
        tunnel.feed_eof()
    return tunnel.reader
