"""How a request is framed for the upstream, and when its connection is used again."""

import socket

import pytest

from gateway.proxy import headers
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


@pytest.mark.parametrize(("method", "length"), [(b"POST", "0"), (b"DELETE", "0"), (b"GET", None)])
async def test_a_method_that_may_have_a_body_states_an_empty_one(gateway, upstream, method, length):
    await gateway.raw(wire.head(b"%b / HTTP/1.1" % method))

    assert upstream.runs[0].headers.get("Content-Length") == length


@pytest.mark.parametrize(("idle", "said"), [("0s", "close"), ("1s", None)])
async def test_a_connection_for_one_request_says_so(serve, upstream, idle, said):
    await (await serve(upstream_idle=idle)).post()

    assert upstream.runs[0].headers.get("Connection") == said


@pytest.mark.parametrize("text", ["a\nX-Added: 1", "a\rX-Added: 1"])
def test_a_line_break_never_reaches_a_head(text):
    for first_line, lines in (text, {}), ("GET /", {"A": text}), ("GET /", {text: "a"}):
        with pytest.raises(ValueError, match="line break"):
            headers.head(first_line, lines)
