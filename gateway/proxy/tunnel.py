"""WebSocket: after the 101, bytes pass both ways unread.

No other upgrade is passed on. An h2c tunnel would carry requests past every check.
"""

import asyncio
from contextlib import suppress

from aiohttp import StreamReader
from aiohttp.base_protocol import BaseProtocol

from gateway.proxy import headers
from gateway.proxy.exchange import Exchange
from gateway.proxy.hooks import flow
from gateway.proxy.upstream import Answer

UPGRADE = {"Connection": "Upgrade", "Upgrade": "websocket"}


def is_wanted(exchange: Exchange) -> bool:
    return (
        exchange.method == "GET"
        and exchange.headers.get("Upgrade", "").lower() == "websocket"
        and "upgrade" in headers.tokens(exchange.headers, "Connection")
    )


async def run(exchange: Exchange, answer: Answer) -> None:
    client, connection = exchange.connection, answer.response.connection
    exchange.reply.status, exchange.reply.keep_alive = 101, False
    if client.transport is None or connection is None or (upstream := connection.protocol) is None:
        return
    block = answer.block_without("x-request-id") + exchange.id_line + headers.to_block(UPGRADE)
    client.transport.write(b"HTTP/1.1 101 Switching Protocols\r\n%b\r\n" % block)
    exchange.reply.started = True
    patience = exchange.port.limits.idle_upload
    copies = [
        asyncio.create_task(_copy(flow.upgraded_bytes(client), upstream, patience)),
        asyncio.create_task(_copy(flow.upgraded_bytes(upstream), client, patience)),
    ]
    try:
        await asyncio.wait(copies, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for copy in copies:
            copy.cancel()


async def _copy(source: StreamReader, sink: BaseProtocol, patience: float) -> None:
    with suppress(OSError, RuntimeError):
        while (data := await source.readany()) and sink.transport:
            sink.transport.write(data)
            await flow.drain(sink, patience)
