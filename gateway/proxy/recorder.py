"""Reads an answer at the upstream's pace while the client follows at its own."""

import asyncio
from functools import partial

from gateway.proxy import forward
from gateway.proxy.deadlines import Deadline
from gateway.proxy.exchange import Exchange
from gateway.proxy.spool import CHUNK, IN_MEMORY, Spool
from gateway.proxy.upstream import Answer


class Recorder:
    """The end of the answer is kept from the client until `finish`."""

    __slots__ = ("_exchange", "_feeder", "_more", "_recording", "_spool")

    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self._spool = Spool(exchange.port.disk)
        self._feeder: asyncio.Task[None] | None = None
        self._recording = True

    async def record(self, answer: Answer, limit: int, deadline: Deadline) -> Spool | None:
        """Read the answer to its end. Return its body, unless that cannot be kept."""
        spool, keep = self._spool, limit > 0 and (answer.length or 0) <= limit
        # A short answer is sent in one piece, so that a failure can still become a proper error.
        if not answer.arrived and (answer.length or IN_MEMORY) >= IN_MEMORY:
            self._follow(answer)
        while (keep or not self._feeder) and not answer.finished:
            chunk = await answer.read()
            try:
                spool.append(chunk)
            except OSError:
                keep = False
            keep = keep and spool.size <= limit
            if self._feeder:
                self._more.set()
        if not answer.finished:
            await self._pass_on_the_rest(answer, deadline)
        return spool if keep else None

    async def finish(self, answer: Answer) -> None:
        exchange = self._exchange
        if not self._feeder:
            forward.begin(exchange, answer)
            return exchange.reply.end(self._spool.whole())
        # The answer can be replayed by now, so a slow client may not keep a full disk full.
        if await self._catch_up(1 if exchange.port.disk.full else None):
            return exchange.reply.end()
        return exchange.reply.abort()

    def close(self) -> None:
        if self._feeder:
            self._feeder.cancel()
        self._spool.close()

    def _follow(self, answer: Answer) -> None:
        forward.begin(self._exchange, answer)
        self._more = asyncio.Event()
        self._feeder = asyncio.create_task(self._feed())

    async def _feed(self) -> None:
        reply, sent = self._exchange.reply, 0
        reply.send(b"")
        while reply.open and (self._recording or sent < self._spool.size):
            if chunk := self._spool.read(sent, CHUNK):
                sent += len(chunk)
                await reply.write(chunk)
            else:
                self._more.clear()
                await self._more.wait()

    async def _catch_up(self, patience: float | None) -> bool:
        assert self._feeder
        self._recording = False
        self._more.set()
        await asyncio.wait([self._feeder], timeout=patience)
        return self._feeder.done() and not self._feeder.exception()

    async def _pass_on_the_rest(self, answer: Answer, deadline: Deadline) -> None:
        """What is not stored has no total limit, as long as somebody is reading it."""
        exchange = self._exchange
        if exchange.reply.open:
            exchange.connection.on_lost = partial(deadline.move, deadline.when)
            deadline.lift()
        if not await self._catch_up(None):
            exchange.reply.abort()
        self._spool.close()
        while not answer.finished:
            await exchange.reply.write(await answer.read())
