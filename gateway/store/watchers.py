"""Waits for a record that is running, on this gateway or on any other."""

import asyncio
import time
from contextlib import suppress

from gateway.store.batcher import Batcher
from gateway.store.database import WAIT_TICK, Database, Unavailable
from gateway.store.records import Identity


class Watchers:
    """One task for each record serves all who wait for it."""

    def __init__(self, database: Database) -> None:
        self._running = Batcher(database, "running_all")
        self._tasks: dict[Identity, asyncio.Task[None]] = {}

    async def wait(self, identity: Identity, seconds: float) -> None:
        """Until the record stops running, but for a second at most."""
        if identity not in self._tasks:
            self._tasks[identity] = asyncio.create_task(self._watch(identity))
        await asyncio.wait([self._tasks[identity]], timeout=seconds)

    async def _watch(self, identity: Identity) -> None:
        with suppress(Unavailable):
            for _ in range(int(1 / WAIT_TICK)):
                # On the tick, so that all watchers share one statement.
                await asyncio.sleep(WAIT_TICK - time.monotonic() % WAIT_TICK)
                if not (await self._running.submit(identity))[0]:
                    break
        del self._tasks[identity]
