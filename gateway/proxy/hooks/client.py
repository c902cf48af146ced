"""aiohttp's client, made to send each request once and as it is."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, cast

import aiohttp
from aiohttp import http_writer
from aiohttp.base_protocol import BaseProtocol
from aiohttp.client_proto import ResponseHandler
from multidict import CIMultiDict
from yarl import URL

from gateway.proxy import headers
from gateway.proxy.hooks.flow import BUFFER, Unpaused

# For an identity lookup. aiohttp's own would drop the bytes of a credential that are not UTF-8.
http_writer._serialize_headers = cast(Any, headers.head)


class Outgoing(NamedTuple):
    """A request as it goes on the wire. A session from `faithful_session` takes one as `data`."""

    first: bytes  # The head, and a body that is in memory.
    stream: AsyncIterator[bytes] | None
    chunked: bool


class _Request(aiohttp.ClientRequest):
    """Sends an `Outgoing`.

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
        first, stream, chunked = given["data"]
        writer = http_writer.StreamWriter(cast(BaseProtocol, conn.protocol), given["loop"])
        writer._write(first)
        if stream:
            writer.chunked, self._body = chunked, aiohttp.AsyncIterablePayload(stream)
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


class _ResponseHandler(Unpaused, ResponseHandler):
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
