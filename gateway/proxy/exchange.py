"""One request from a client: its target, its body, and how it is answered and reported."""

import asyncio
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from typing import cast

from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError
from multidict import CIMultiDict

from gateway.errors import Code, Outcome, Problem
from gateway.metrics import RouteMetrics
from gateway.proxy import headers
from gateway.proxy.hooks.server import Connection
from gateway.proxy.reply import Reply
from gateway.proxy.spool import Disk, Spool
from gateway.settings.model import Limits

_SLOWEST_UPLOAD = 1024  # Bytes a second, on average, for a body that the gateway has to hold.
_ABSOLUTE_TARGET = re.compile(r"https?://([^/?#@]+)(?![^/?])/?(.*)", re.IGNORECASE)
JSON = b"Content-Type: application/json\r\n"


@dataclass(slots=True)
class Port:
    """What the exchanges of one listener share."""

    limits: Limits
    disk: Disk
    report: Callable[["Exchange"], None]
    in_flight: int = 0
    draining: bool = False


class Exchange:
    __slots__ = (
        "_expects", "_reported", "body", "connection", "headers", "key", "method", "metrics",
        "outcome", "overhead", "path", "port", "query", "reply", "request", "request_id",
        "started", "target",
    )  # fmt: skip

    def __init__(self, request: web.BaseRequest, port: Port) -> None:
        self.started = port.disk.last_request = time.monotonic()
        self.request = request
        self.connection = cast(Connection, request.protocol)
        self.port = port
        self.method = request.method
        self.headers: headers.Headers = request.headers
        self.target = request.raw_path
        if self.target[:1] != "/" and (url := _ABSOLUTE_TARGET.fullmatch(self.target)):
            # RFC 9112 section 3.2.2: the target's host replaces the header.
            self.target, self.headers = "/" + url[2], CIMultiDict(request.headers)
            self.headers["Host"] = url[1]
        self.path, _, self.query = self.target.partition("?")
        self.request_id = headers.request_id(self.headers.get("X-Request-Id"))
        self.body = Spool(port.disk)
        self.reply = Reply(request, port.limits.idle_upload)
        self._expects = "Expect" in self.headers
        # For the log and the metrics.
        self.metrics: RouteMetrics | None = None
        self.outcome: Outcome = "passed"
        self.key: str | None = None  # Empty for a keyed request whose key is not known.
        self.overhead = 0.0
        self._reported = False

    def admit(self) -> None:
        """Refuse what is over a limit, or what an upstream might read differently than we do."""
        limits = self.port.limits
        if self.port.in_flight > limits.in_flight:
            raise Problem(Code.OVERLOADED, "Too many requests are in flight. Retry shortly.")
        size = len(self.target) + len(b"".join(chain.from_iterable(self.request.raw_headers)))
        if size > limits.header_size:
            raise malformed(431, limits)
        if self.target[:1] != "/" and (self.method, self.target) != ("OPTIONS", "*"):
            raise Problem(Code.REQUEST_INVALID, "The request's target must be a path.")
        if self.method == "CONNECT":
            raise Problem(Code.REQUEST_INVALID, "The gateway opens no tunnels.", status=405)
        if "Transfer-Encoding" in self.headers and not (
            self.request.version >= (1, 1) and headers.plainly_framed(self.headers)
        ):
            self.reply.keep_alive = False
            detail = "Transfer-Encoding must be chunked alone, and needs HTTP/1.1."
            raise Problem(Code.REQUEST_INVALID, detail)

    def forwarded_headers(self) -> CIMultiDict[str]:
        return headers.forwarded(self.headers, self.request_id, self.request.remote)

    async def read_body(self, limit: int) -> Spool:
        """Read the whole body into `body`. After a refusal, what was read is still there."""
        content, body = self.request.content, self.body
        size = 0 if content.is_eof() else self.request.content_length or 0
        while size <= limit and not content.at_eof():
            try:
                body.append(chunk := await self.next_chunk(body.size))
            except OSError:
                raise Problem(Code.OVERLOADED, "The gateway cannot spool the body.") from None
            if body.on_disk:
                if self.port.disk.full:
                    raise Problem(Code.OVERLOADED, "The gateway's spool is full. Retry shortly.")
                await body.give_way(body.size, len(chunk))
            size = body.size
        if max(size, body.size) > limit:
            raise Problem(Code.REQUEST_TOO_LARGE, f"The body may be at most {limit} bytes here.")
        return body

    async def next_chunk(self, holding: int | None = None) -> bytes:
        """More of the body; empty at its end. A body that is being held must not trickle."""
        content, patience = self.request.content, self.port.limits.idle_upload
        try:
            if content.is_eof():
                return content.read_nowait()
            if self._expects:
                self._continue()
            if holding is not None:
                behind = time.monotonic() - self.started - holding / _SLOWEST_UPLOAD
                patience -= max(0, behind)
            async with asyncio.timeout(patience):
                return await content.readany()
        except TimeoutError:
            raise Problem(Code.REQUEST_INVALID, "The upload stalled.", status=408) from None
        except (OSError, RuntimeError, web.RequestPayloadError, HttpProcessingError):
            raise Problem(Code.REQUEST_INVALID, "The body is malformed or cut short.") from None

    def begin(self, status: int, block: bytes, length: int | None, reason: str = "") -> None:
        if self.port.draining:
            self.reply.keep_alive = False
        self.reply.begin(status, block, length, reason)

    @property
    def id_line(self) -> bytes:
        return b"X-Request-Id: %b\r\n" % self.request_id.encode()

    def respond(self, status: int, block: bytes, body: bytes) -> None:
        """A whole answer of the gateway's own."""
        self.begin(status, block + self.id_line, len(body))
        self.reply.end(body)

    def refuse(self, problem: Problem) -> None:
        """Answer with an error, or break the transfer if another answer is partly sent."""
        if self.reply.started and not self.reply.ended:
            self.reply.abort()
            return
        self.outcome = problem.code.outcome
        lines = {
            "Content-Type": "application/problem+json",
            "X-Should-Retry": "true" if problem.retry else "false",
        }
        if problem.retry:
            lines["Retry-After"] = "1"
        # Overload is refused before anyone has looked for a key.
        keyed = self.key is not None or problem.code is Code.OVERLOADED
        if keyed and (origin := self.headers.get("Origin")):
            lines |= {
                "Access-Control-Allow-Origin": origin,
                "Access-Control-Allow-Credentials": "true",
                "Access-Control-Expose-Headers": "Retry-After, X-Should-Retry, X-Request-Id",
                "Vary": "Origin",
            }
        self.respond(problem.status, headers.to_block(lines), problem.document(self.request_id))

    def hang_up(self) -> None:
        """The client has its answer but work goes on: its next request must not wait for that."""
        self.reply.keep_alive = False
        self.connection.force_close()
        self.report()

    def report(self) -> None:
        if not self._reported:
            self._reported = True
            self.port.report(self)

    def _continue(self) -> None:
        """The gateway answers `Expect` itself, when it first needs the body."""
        self._expects = False
        wanted = "100-continue" in headers.tokens(self.headers, "Expect")
        transport = self.connection.transport
        if wanted and transport and self.request.version >= (1, 1) and not self.reply.started:
            transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")


def malformed(status: int, limits: Limits) -> Problem:
    if status == 431:
        detail = f"The request's head may be at most {limits.header_size} bytes, in 256 lines."
        return Problem(Code.REQUEST_INVALID, detail, status=431)
    return Problem(Code.REQUEST_INVALID, "The request is not valid HTTP/1.1.")
