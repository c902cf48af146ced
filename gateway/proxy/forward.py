"""Passes a request and its answer through, in constant memory, storing nothing."""

import time
from collections.abc import AsyncIterator, Awaitable, Callable

from gateway.errors import Code, Problem
from gateway.proxy import tunnel
from gateway.proxy.deadlines import Deadline
from gateway.proxy.exchange import Exchange
from gateway.proxy.spool import Spool
from gateway.proxy.upstream import Answer, NotSent, OutcomeUnknown, Upstream


def unreachable(error: NotSent) -> Problem:
    return Problem(Code.UPSTREAM_UNREACHABLE, f"Nothing was sent: {error}. It is safe to retry.")


def timed_out(timeout: float) -> Problem:
    detail = f"No answer came within {timeout:g} s. The upstream may still be doing the work."
    return Problem(Code.UPSTREAM_TIMEOUT, detail)


async def forward(
    exchange: Exchange,
    upstream: Upstream,
    timeout: float,
    on_head: Callable[[int], Awaitable[None]] | None = None,
) -> None:
    lines = exchange.forwarded_headers()
    if websocket := tunnel.is_wanted(exchange):
        lines.update(tunnel.UPGRADE)
    upload = None
    body: Spool | AsyncIterator[bytes] = exchange.body
    content = exchange.request.content
    try:
        with Deadline(upstream.clock, timeout) as deadline:
            if not content.is_eof() or exchange.body.size:
                upload = _Upload(exchange, deadline, timeout)
                body = upload.chunks()
            elif not content.at_eof():
                body = Spool(exchange.port.disk, await exchange.next_chunk())
            answer = await upstream.send(exchange.method, exchange.target, lines, body)
    except NotSent as error:
        raise unreachable(error) from None
    except TimeoutError:
        raise timed_out(timeout) from None
    except OutcomeUnknown as error:
        if upload and upload.problem:
            raise upload.problem from None
        raise _failed(error) from None
    with answer:
        if on_head:
            await on_head(answer.status)
        if websocket and answer.status == 101:
            await tunnel.run(exchange, answer)
        else:
            await relay(exchange, answer)


def begin(exchange: Exchange, answer: Answer) -> None:
    block = answer.block if "X-Request-Id" in answer.headers else answer.block + exchange.id_line
    exchange.begin(answer.status, block, answer.length, answer.reason)


async def relay(exchange: Exchange, answer: Answer) -> None:
    """Pass an answer on at the client's pace, for as long as the client stays."""
    reply = exchange.reply
    exchange.connection.on_lost = answer.response.close
    begin(exchange, answer)
    if not answer.arrived:
        reply.send(b"")
    try:
        while reply.open:
            chunk = await answer.read()
            if answer.finished:
                return reply.end(chunk)
            await reply.write(chunk)
    except OutcomeUnknown as error:
        if reply.open:
            raise _failed(error) from None


def _failed(error: OutcomeUnknown) -> Problem:
    return Problem(Code.UPSTREAM_FAILED, f"The request may have been carried out, but {error}.")


class _Upload:
    """A body on its way. Time spent waiting for the client does not count against the upstream."""

    def __init__(self, exchange: Exchange, deadline: Deadline, timeout: float) -> None:
        self._deadline = deadline
        self.problem: Problem | None = None
        self._exchange = exchange
        self._timeout = timeout

    async def chunks(self) -> AsyncIterator[bytes]:
        exchange = self._exchange
        async for chunk in exchange.body.stream():  # What was read while looking for a key.
            yield chunk
        while not exchange.request.content.at_eof():
            self._deadline.lift()
            try:
                chunk = await exchange.next_chunk()
            except Problem as problem:
                self.problem = problem
                if exchange.reply.started:  # The answer would wait for the rest.
                    exchange.reply.abort()
                raise
            self._deadline.move(time.monotonic() + self._timeout)
            yield chunk
