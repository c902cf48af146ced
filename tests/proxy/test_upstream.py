"""A connection to the upstream is used again only when both sides are done with it."""

import socket

from gateway.proxy.hooks import client
from tests.support import wire


async def test_a_connection_that_still_owes_a_body_is_closed(serve, monkeypatch):
    """Or the next caller's request would become that body, and get this caller's answer."""
    made = client._ResponseHandler.connection_made

    def answered_on_accept(protocol, transport):
        made(protocol, transport)
        protocol.data_received(b"HTTP/1.1 503 Busy\r\nContent-Length: 0\r\n\r\n")

    monkeypatch.setattr(client._ResponseHandler, "connection_made", answered_on_accept)
    with socket.create_server(("127.0.0.1", 0)) as upstream:
        url = f"http://127.0.0.1:{upstream.getsockname()[1]}"
        gateway = await serve(upstream=url, upstream_idle="1h", defaults={"timeout": "5s"})

        async with gateway.connect() as (reader, writer):
            writer.write(wire.head(b"POST /alice HTTP/1.1", b"Content-Length: 500") + b"x")
            assert b" 503 " in await wire.until(reader, b"\r\n")
        assert (await gateway.post(caller="Bearer bob")).status == 503

        with upstream.accept()[0] as first:
            assert b"bob" not in first.recv(65536)
