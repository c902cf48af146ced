"""The ledger: claim a key, keep its lease, settle it. The states are drawn in its migration."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from typing import Any, TypeVar

from gateway import logs
from gateway.errors import Code, Problem
from gateway.store.batcher import Batcher
from gateway.store.database import RETRY_PAUSE, Database, Unavailable
from gateway.store.doubts import Doubts
from gateway.store.records import INLINE, PART, Body, Claim, Found, Identity, Settlement
from gateway.store.watchers import Watchers

T = TypeVar("T")
PUT_PART = "SELECT idempotency.put_part($1, $2, $3, $4)"


class Ledger:
    def __init__(self, database: Database, lease: float) -> None:
        self.database = database
        self.lease = lease
        self.held: dict[str, Lease] = {}  # By owner: this process's claims, until settled.
        self.doubts = Doubts(self.settle)
        self._claims = Batcher(database, "claim_all", if_locked="claim_around_locks")
        self._settlements = Batcher(database, "settle_all", if_locked="settle_around_locks")
        self._watchers = Watchers(database)
        self._closed = False

    async def claim(self, claim: Claim, wait: float = 0) -> Found:
        """Claim the key, or say what holds it, waiting up to `wait` for that to finish."""
        deadline = time.monotonic() + wait
        while True:
            found = Found(*await self._claims.submit(claim))
            if found.state == "claimed":
                self.doubts.committing = True
                return found
            if found.state in ("running", "unknown"):
                # Just after an outage, this process knows more about its claims than the ledger.
                owner = found.owner.replace("-", "")
                if await self.doubts.release(owner):
                    continue
                if owner in self.held:
                    found = found._replace(state="running")
            left = deadline - time.monotonic()
            pending = found.state == "busy" or (
                found.state == "running" and found.fingerprint == claim.fingerprint
            )
            if not pending or left <= 0:
                return found
            await self._watchers.wait(claim[:3], left)

    async def acquire(self, claim: Claim, wait: float = 0) -> "Lease | Found":
        """As `claim`, for work that this process does itself."""
        try:
            found = await self.claim(claim, wait)
        except Unavailable as error:
            if error.sent:
                self.doubts.add(claim)
            raise
        if found.state != "claimed":
            return found
        if self._closed:  # The work would only be cut off.
            await self._settle_all([claim.settlement("release")])
            raise Unavailable("the gateway is stopping", sent=False)
        return Lease(self, claim)

    async def settle(self, settlement: Settlement) -> bool:
        """Whether the owner still held the record."""
        deadline = time.monotonic() + self.database.timeout
        while (held := (await self._settlements.submit(settlement))[0]) is None:
            # A renewal does not wait, because the next round of all the others waits for it.
            if settlement.action == "renew" or time.monotonic() > deadline:
                raise Unavailable("the record is locked", sent=False)
            await asyncio.sleep(RETRY_PAUSE)
        return bool(held)

    async def body(
        self, identity: Identity, owner: str, size: int, inline: bytes | None
    ) -> AsyncIterator[bytes]:
        """A stored body, piece by piece."""
        if inline is not None:
            yield inline
            return
        for start in range(0, size, PART):
            sql = "SELECT idempotency.get_part($1, $2, $3)"
            if (part := await self.database.value(sql, identity, owner, start)) is None:
                raise Problem(Code.IDEMPOTENCY_UNAVAILABLE, "The stored body has just gone. Retry.")
            yield part

    async def renew_leases(self) -> None:
        await self.keep_renewing(
            self.held, lambda it: self.settle(it.claim.settlement("renew", lease=self.lease))
        )

    async def keep_renewing(
        self, held: Mapping[Any, T], renew: Callable[[T], Awaitable[object]]
    ) -> None:
        """Four times in each lease, and sooner after a failure."""
        failed = False
        while True:
            await asyncio.sleep(min(self.lease / 4, RETRY_PAUSE) if failed else self.lease / 4)
            results = await asyncio.gather(*map(renew, held.values()), return_exceptions=True)
            failed = any(isinstance(result, BaseException) for result in results)

    async def close(self) -> None:
        """Give up whatever outlived the drain."""
        self._closed = True
        claims = [lease.claim for lease in self.held.values()]
        for claim in claims:
            _log("error", "outcome unknown", claim)
        await asyncio.gather(
            self.doubts.release_some(),
            self._settle_all(
                claim.settlement("unknown", error="the gateway stopped first") for claim in claims
            ),
        )
        for lease in self.held.values():
            if lease.holder:
                lease.holder.cancel()
        for claim in self.doubts.unchecked():
            _log("warning", "not forwarded, but the key may be held", claim)

    async def _settle_all(self, rows: Iterable[Settlement]) -> None:
        await asyncio.gather(*map(self.settle, rows), return_exceptions=True)


class Lease:
    """A claim that this process holds, and renews until it is settled or dropped.

    The three ways to settle it never fail. While the database is away they leave `pending` set,
    so that the client can have its answer before the owner calls `persist`.
    """

    __slots__ = ("_ledger", "claim", "holder", "pending")

    def __init__(self, ledger: Ledger, claim: Claim) -> None:
        self._ledger = ledger
        self.claim = claim
        self.holder = asyncio.current_task()
        self.pending: Callable[[], Awaitable[object]] | None = None
        ledger.held[claim.owner] = self

    async def complete(self, status: int, headers: bytes | None, body: Body | None) -> None:
        """Store the answer; with no `body`, only its status."""
        await self._attempt(lambda: self._store(status, headers, body))

    async def release(self) -> None:
        """Nothing was done: free the key."""
        await self._attempt(lambda: self._ledger.settle(self.claim.settlement("release")))

    async def abandon(self, error: str) -> None:
        """The work may have been done: hold the key as unknown."""
        settlement = self.claim.settlement("unknown", error=error)
        await self._attempt(lambda: self._ledger.settle(settlement))

    async def persist(self) -> None:
        while self.pending:
            await asyncio.sleep(RETRY_PAUSE)
            await self._attempt(self.pending)

    def drop(self) -> None:
        """Stop renewing. A claim that was not settled lapses into unknown."""
        self._ledger.held.pop(self.claim.owner, None)

    async def _attempt(self, write: Callable[[], Awaitable[object]]) -> None:
        try:
            await write()
        except Unavailable:
            self.pending = write
        else:
            self.pending = None
            self.drop()

    async def _store(self, status: int, headers: bytes | None, body: Body | None) -> None:
        claim, size, inline = self.claim, None if body is None else body.size, None
        if body is not None and body.size <= INLINE:
            inline = body.read(0, INLINE)
        elif body is not None:
            for start in range(0, body.size, PART):
                part = body.read(start, PART)
                await self._ledger.database.fetch(PUT_PART, claim[:3], claim.owner, start, part)
        answer = claim.settlement("done", status, size, headers, inline)
        if not await self._ledger.settle(answer):
            _log("warning", "answer not stored: the key has changed hands", claim)


def _log(level: str, message: str, claim: Claim) -> None:
    identity = dict(zip(("key", "organization", "caller"), claim, strict=False))
    logs.event(level, message, **identity, request_id=claim.request_id)
