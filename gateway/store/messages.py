"""The one queue behind the inbox and jobs: enqueue, take under a lease, report."""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from datetime import datetime
from typing import Literal, NamedTuple

from gateway.errors import Code, Problem
from gateway.store.batcher import Batcher
from gateway.store.database import WAIT_TICK, Database, Unavailable
from gateway.store.ledger import PUT_PART, Ledger
from gateway.store.records import INLINE, PART, Body, Claim, Found, Scope, new_owner

_TRY_LOCK = "SELECT pg_try_advisory_xact_lock(idempotency.lock_id($1, $2))"
_CLAIM = "SELECT * FROM idempotency.claim_all($1)"
_REPORT = "SELECT * FROM idempotency.report_all($1)"
_DECLARE = """
INSERT INTO idempotency.queues SELECT * FROM unnest($1::text[], $2::float8[]) ORDER BY 1
ON CONFLICT (name) DO UPDATE SET retention = excluded.retention"""


async def declare(database: Database, retentions: Mapping[str, float]) -> None:
    """Open these queues to `idempotency.enqueue`."""
    await database.fetch(_DECLARE, list(retentions), list(retentions.values()))


ReportAction = Literal["done", "retry", "dead", "unsent", "renew"]


class Message(NamedTuple):
    """`idempotency.taken`, the token of the attempt, and when this process asked for it."""

    key: str
    id: str
    attempt: int
    due_at: datetime
    request_id: str | None
    size: int
    headers: bytes
    body: bytes | None
    owner: str
    taken_at: float


class Messages:
    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        # Set when this process has queued a message for that scope.
        self.arrivals: defaultdict[Scope, asyncio.Event] = defaultdict(asyncio.Event)
        self._reports = Batcher(ledger.database, "report_all")
        self._large = asyncio.Semaphore(2)  # They must not take every connection.

    async def enqueue(
        self,
        key: str,
        scope: Scope,
        headers: bytes,
        body: Body,
        *,
        retention: float,
        request_id: str,
        path: str,
        delay: float = 0,
    ) -> Found:
        """Commit a record and its message (`claimed`), or return what holds the key."""
        inline = body.read(0, INLINE) if body.size <= INLINE else None
        # `rerun`: a direct webhook's unknown outcome is delivered again once it moves to the inbox.
        claim = Claim(
            key, *scope, new_owner(), retention, 0, True, None, None, request_id, "POST", path,
            delay, body.size, headers, inline,
        )  # fmt: skip
        deadline = time.monotonic() + self.ledger.database.timeout
        while True:
            if inline is None:
                found = await self._enqueue_large(claim, body)
            else:
                found = await self.ledger.claim(claim)
            if found and found.state != "busy":
                break
            if time.monotonic() > deadline:
                # Not 409: a caller might take that for "already queued", and this may roll back.
                detail = "An open transaction is storing this key. Retry shortly."
                raise Problem(Code.IDEMPOTENCY_IN_PROGRESS, detail, status=503)
            await asyncio.sleep(WAIT_TICK)
        if found.state == "claimed":
            self.arrivals[scope].set()
        return found

    async def _enqueue_large(self, claim: Claim, body: Body) -> Found | None:
        """One transaction of its own, so that the parts appear together with the message."""
        database = self.ledger.database
        timeout = database.timeout * (1 + body.size / (8 * PART))
        async with self._large_turn(), database.connection(timeout) as connection:
            await connection.execute(
                "BEGIN ISOLATION LEVEL READ COMMITTED; SELECT idempotency.commit_durably();"
                # Should this process freeze, the server frees the key.
                f"SET LOCAL idle_in_transaction_session_timeout = {timeout * 1000:.0f}"
            )
            found = None
            if await connection.fetchval(_TRY_LOCK, claim.key, claim.caller):
                found = Found(*(await connection.fetch(_CLAIM, [claim]))[0])
            if found and found.state == "claimed":
                for start in range(0, body.size, PART):
                    part = body.read(start, PART)
                    await connection.execute(PUT_PART, claim[:3], claim.owner, start, part)
            await connection.execute("COMMIT")
        return found

    @asynccontextmanager
    async def _large_turn(self) -> AsyncIterator[None]:
        """Large work may wait and run for long, but not for a database that is away."""
        database = self.ledger.database
        await database.fetch("SELECT")
        async with self._large:
            if not database.healthy:
                raise Unavailable("it failed meanwhile", sent=False)
            yield

    async def take(
        self, scope: Scope, most: int, since: datetime | None, held: Sequence[str] = ()
    ) -> list[Message]:
        """Lease messages that are due, oldest first, from `since` on, except the ids in `held`."""
        owner, now = new_owner(), time.monotonic()
        rows = await self.ledger.database.fetch(
            "SELECT * FROM idempotency.take($1, $2, $3, $4, $5, $6)",
            *(scope.caller, most, since, owner, self.ledger.lease, held),
        )
        return [Message._make((*row, owner, now)) for row in rows]

    async def report(
        self,
        message: Message,
        action: ReportAction,
        due_in: float | None = None,
        status: int | None = None,
        error: str | None = None,
    ) -> bool:
        """Whether the attempt still held the message."""
        row = message.key, message.id, message.owner, action, due_in, status, error
        if action == "done" and message.size > PART:
            # Dropping many such payloads could outlast the timeout of a batch, at every try.
            async with self._large_turn():
                return bool(await self.ledger.database.value(_REPORT, [row]))
        return bool((await self._reports.submit(row))[0])
