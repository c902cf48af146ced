"""Connections to PostgreSQL. Every use ends by a deadline, even when the server is frozen."""

import asyncio
import os
import ssl
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any
from urllib.parse import urlencode

import asyncpg
from asyncpg.exceptions import ClientConfigurationError

from gateway import logs, metrics
from gateway.errors import Code, Problem
from gateway.store import urls

if TYPE_CHECKING:
    Connection = asyncpg.Connection[asyncpg.Record]
else:
    Connection = asyncpg.Connection

CONNECTIONS = 10
RETRY_PAUSE = 0.2  # Seconds before a call that failed is made again.
WAIT_TICK = 0.02  # Seconds between looks at what others are holding.
_IDLE = 60.0  # Seconds. A firewall may have dropped an older connection without a word.
_FAILURES = (
    asyncpg.PostgresError,
    asyncpg.InterfaceError,
    asyncpg.InternalClientError,
    OSError,
    UnicodeError,  # A host's name that DNS cannot carry.
)
# Each of these rolls the statement back, so it is safe to send again.
_CONTENTION = (
    asyncpg.DeadlockDetectedError,
    asyncpg.SerializationError,
    asyncpg.LockNotAvailableError,
)
# SQLSTATE classes that pass by themselves: connection, read-only, rollback, resources, locks,
# shutdown and system errors.
_PASSING = ("08", "25", "40", "53", "55", "57", "58")


class Unavailable(Problem):
    """The database failed, or did not answer in time. If `sent`, a write may yet commit."""

    def __init__(self, cause: str, *, sent: bool, mistake: bool = False) -> None:
        super().__init__(
            Code.IDEMPOTENCY_UNAVAILABLE,
            "The gateway cannot reach its database. Retry with the same key.",
        )
        self.cause = cause
        self.sent = sent
        self.mistake = mistake  # Waiting will not mend it: a wrong password, a missing right.


class Database:
    """A pool of stateless connections to the primary.

    asyncpg's pool will not do: giving back a connection waits for a frozen server, and so does
    connecting to a list of hosts whose first one is frozen.
    """

    def __init__(self, url: str, timeout: float) -> None:
        self.timeout = timeout
        self.healthy = True
        self._hosts, self._parameters = urls.parse(url)
        self._idle: list[tuple[Connection, float]] = []
        self._slots = asyncio.Semaphore(CONNECTIONS)
        self._behind_pooler = False

    async def fetch(
        self, sql: str, *args: object, timeout: float | None = None, if_locked: str | None = None
    ) -> list[asyncpg.Record]:
        """Run one statement in its own transaction. `if_locked` replaces one that meets a lock."""
        async with self.connection(timeout) as connection:
            while True:
                try:
                    return await connection.fetch(sql, *args)
                except _CONTENTION:
                    sql = if_locked or sql

    async def value(self, sql: str, *args: object) -> Any:
        return (await self.fetch(sql, *args))[0][0]

    @asynccontextmanager
    async def connection(self, timeout: float | None = None) -> AsyncIterator[Connection]:
        """Lend a connection. On any failure it is cut, which rolls back its transaction."""
        connection = None
        started = time.monotonic()
        try:
            async with asyncio.timeout(self.timeout if timeout is None else timeout), self._slots:
                connection = self._reuse() or await self._connect()
                yield connection
        except BaseException as error:
            if connection:
                connection.terminate()
            if not isinstance(error, _FAILURES):
                raise
            sent, mistake = connection is not None, _is_mistake(error)
            raise Unavailable(self._failed(error), sent=sent, mistake=mistake) from None
        ended = time.monotonic()
        self._idle.append((connection, ended))
        metrics.DATABASE_SECONDS.observe(ended - started)
        if not self.healthy:
            self.healthy = True
            logs.event("info", "database available")

    def close(self) -> None:
        while self._idle:
            self._idle.pop()[0].terminate()

    def _failed(self, error: Exception) -> str:
        cause = _describe(error)
        self.close()  # What broke one connection has most likely broken them all.
        metrics.DATABASE_ERRORS.inc()
        if self.healthy:
            self.healthy = False
            logs.event("error", "database unavailable", cause=cause)
        return cause

    def _reuse(self) -> Connection | None:
        while self._idle:
            connection, since = self._idle.pop()
            if not connection.is_closed() and time.monotonic() - since < _IDLE:
                return connection
            connection.terminate()
        return None

    async def _connect(self) -> Connection:
        if len(self._hosts) == 1:
            return await self._connect_to(self._hosts[0])
        failures = []
        for host in list(self._hosts):
            try:
                async with asyncio.timeout(self.timeout / len(self._hosts)):
                    return await self._connect_to(host)
            except BaseException as error:
                # To the back, so that a frozen host does not delay every connection.
                self._hosts.remove(host)
                self._hosts.append(host)
                if not isinstance(error, _FAILURES):
                    raise
                failures.append(f"{host}: {_describe(error)}")
        raise ConnectionError("; ".join(failures))

    async def _connect_to(self, host: urls.Host) -> Connection:
        for name in urls.FILES:  # The error from `ssl` would not say which file.
            if (path := self._parameters.get(name)) and not os.access(path, os.R_OK):
                raise ClientConfigurationError(f"{name}: cannot read {path}")
        prepares = not self._behind_pooler
        connection = await asyncpg.connect(
            "postgresql://?" + urlencode(self._parameters),
            host=host.name,
            port=host.port,
            statement_cache_size=100 * prepares,
        )
        try:
            # Without arguments these are not prepared, so they are safe behind a pooler.
            writable = await connection.execute(
                "SELECT WHERE current_setting('transaction_read_only') = 'off'"
            )
            if writable != "SELECT 1":
                raise ConnectionError("the server is read-only")
            # A stricter level would only add retries. A pooler's sessions are not ours to change,
            # and it gives itself away by inventing the process id.
            direct = await connection.execute(
                "SELECT set_config('default_transaction_isolation', 'read committed', false) "
                f"WHERE pg_backend_pid() = {connection.get_server_pid():d}"
            )
        except BaseException:
            connection.terminate()
            raise
        if prepares and direct != "SELECT 1":  # It moves us to servers that lack our statements.
            self._behind_pooler = True
            connection.terminate()
            return await self._connect_to(host)
        return connection


def _is_mistake(error: BaseException) -> bool:
    if isinstance(error, asyncpg.PostgresError):
        return not str(error.sqlstate).startswith(_PASSING)
    return isinstance(error, ClientConfigurationError | ssl.SSLCertVerificationError)


def _describe(error: BaseException) -> str:
    """Only the primary message: the detail may quote a row."""
    if isinstance(error, TimeoutError):
        return "no answer in time"
    return str(error).partition("\n")[0] or type(error).__name__
