"""Calls the upstream. Failures are named for what it may have seen, and translated only here."""

from collections.abc import AsyncIterator
from typing import Self

import aiohttp
from multidict import CIMultiDict
from yarl import URL

from gateway.proxy import headers
from gateway.proxy.deadlines import Clock
from gateway.proxy.hooks.client import Outgoing, faithful_session
from gateway.proxy.spool import Spool
from gateway.settings.model import Settings

_CONNECT_TIMEOUT = 10
_BODILESS = "GET", "HEAD", "OPTIONS", "TRACE"  # Other methods state an empty body's length.
_ANSWER_HEADER_SIZE = 256 * 1024  # Generous: by then the upstream has acted.


class NotSent(Exception):
    """No connection was made, so the upstream saw nothing."""


class OutcomeUnknown(Exception):
    """The upstream may have seen the request, and gave no whole answer."""


class Answer:
    """An answer whose head has arrived."""

    __slots__ = ("_dropped", "block", "headers", "length", "reason", "response", "status")

    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self.response = response
        self.status = response.status
        self.reason = response.reason or ""
        self.headers = response.headers
        self.length = None if "Transfer-Encoding" in self.headers else response.content_length
        self._dropped = headers.NOT_RELAYED
        if self.headers.get("Connection", "keep-alive") != "keep-alive":
            named = headers.tokens(self.headers, "Connection")
            self._dropped |= {name.encode("utf-8", "surrogateescape") for name in named}
        self.block = headers.block(response.raw_headers, self._dropped)

    def block_without(self, *names: str) -> bytes:
        """Its end-to-end headers, less those with these lower-case names."""
        if not any(map(self.headers.__contains__, names)):
            return self.block
        dropped = self._dropped.union(map(str.encode, names))
        return headers.block(self.response.raw_headers, dropped)

    @property
    def faithful(self) -> bool:
        """Whether a client would frame it as we did."""
        return headers.plainly_framed(self.headers) and not (
            (b" : " in self.block or b"\t: " in self.block)
            and any(name != name.strip() for name in self.headers)
        )

    @property
    def arrived(self) -> bool:
        """All of the body is here."""
        return self.response.content.is_eof()

    @property
    def finished(self) -> bool:
        """All of the body has been read. A reset also ends it, but then `read` has to raise."""
        content = self.response.content
        return content.at_eof() and not content.exception()

    async def read(self) -> bytes:
        try:
            return await self.response.content.readany()
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError, RuntimeError):
            raise OutcomeUnknown("the upstream's answer was cut off") from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if not self.response.closed:
            self.response.close()


class Upstream:
    def __init__(self, settings: Settings) -> None:
        self.clock = Clock()  # For the time limits of calls.
        idle = settings.upstream_idle
        connector: aiohttp.BaseConnector
        if settings.upstream.startswith("unix:"):
            url = URL("http://localhost")
            connector = aiohttp.UnixConnector(
                settings.upstream.removeprefix("unix:"),
                limit=0,
                keepalive_timeout=idle or None,
                force_close=not idle,
            )
        else:
            url = URL(settings.upstream)
            connector = aiohttp.TCPConnector(
                limit=0, keepalive_timeout=idle or None, force_close=not idle
            )
        self._url = url
        self._one_use = not idle
        self._host = url.host_port_subcomponent or ""
        given = settings.preserve_host
        self._preserve_host = url.scheme != "https" if given is None else given
        # Connecting must give up first: a call's own timeout cannot tell that nothing was sent.
        timeouts = [it.timeout for it in (settings.defaults, *settings.policies())]
        timeouts += [it.timeout for it in (*settings.webhooks, *settings.queues)]
        connect = min(_CONNECT_TIMEOUT, 0.9 * min(timeouts))
        self._session = faithful_session(
            connector,
            timeout=aiohttp.ClientTimeout(total=None, connect=connect, ceil_threshold=60),
            max_line_size=max(_ANSWER_HEADER_SIZE, settings.limits.header_size),
            max_field_size=max(_ANSWER_HEADER_SIZE, settings.limits.header_size),
            max_headers=1024,
        )

    async def send(
        self, method: str, target: str, lines: CIMultiDict[str], body: Spool | AsyncIterator[bytes]
    ) -> Answer:
        """Send one request, once, and wait for the head of its answer."""
        data = self._frame(method, target, lines, body)
        try:
            response = await self._session.request(
                method, self._url, data=data, allow_redirects=False
            )
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            raise NotSent(f"no connection to the upstream ({type(error).__name__})") from None
        except (aiohttp.ClientError, OSError) as error:
            raise OutcomeUnknown(f"the upstream gave no answer ({type(error).__name__})") from None
        answer = Answer(response)
        if not answer.faithful or (answer.status < 200 and "Upgrade" not in lines):
            response.close()
            raise OutcomeUnknown("the upstream's answer cannot be passed on")
        return answer

    async def close(self) -> None:
        await self._session.close()

    def _frame(
        self, method: str, target: str, lines: CIMultiDict[str], body: Spool | AsyncIterator[bytes]
    ) -> Outgoing:
        if not self._preserve_host or "Host" not in lines:
            lines["Host"] = self._host
        if self._one_use:
            lines.setdefault("Connection", "close")
        whole, stream = b"", None
        if isinstance(body, Spool):
            whole, stream = (b"", body.stream()) if body.on_disk else (body.whole(), None)
            if body.size or method not in _BODILESS:
                lines["Content-Length"] = str(body.size)
        else:
            stream = body
        if chunked := stream is not None and "Content-Length" not in lines:
            lines["Transfer-Encoding"] = "chunked"
        return Outgoing(headers.head(f"{method} {target} HTTP/1.1", lines) + whole, stream, chunked)
