"""Claims that timed out. Nobody will act on them, but they may still commit."""

import asyncio
from collections.abc import Awaitable, Callable
from itertools import islice

from gateway.store.batcher import MOST_ROWS
from gateway.store.database import RETRY_PAUSE
from gateway.store.records import Claim, Settlement

_PATIENCE = 60.0  # Seconds of a working database, after which a claim will not show any more.


class Doubts:
    """Each is released, by its owner token, as soon as it shows in the ledger."""

    def __init__(self, settle: Callable[[Settlement], Awaitable[bool]]) -> None:
        self.committing = True  # A claim has committed since the last one was doubted.
        self._settle = settle
        self._claims: dict[str, tuple[Claim, float]] = {}  # By owner, with the time left.

    def add(self, claim: Claim) -> None:
        self._claims[claim.owner] = claim, _PATIENCE
        self.committing = False

    def unchecked(self) -> list[Claim]:
        """Those that no database has been asked about while it was committing."""
        return [claim for claim, left in self._claims.values() if left == _PATIENCE]

    async def release(self, owner: str) -> bool:
        """For a record that has been seen. False if it is none of these."""
        if owner not in self._claims:
            return False
        await self._settle(self._claims[owner][0].settlement("release"))
        self._claims.pop(owner, None)
        return True

    async def release_forever(self) -> None:
        while True:
            await asyncio.sleep(RETRY_PAUSE)
            await self.release_some()

    async def release_some(self) -> None:
        doubts = list(islice(self._claims.values(), MOST_ROWS))  # They take turns.
        releases = (self._settle(claim.settlement("release")) for claim, _ in doubts)
        results = await asyncio.gather(*releases, return_exceptions=True)
        for (claim, left), released in zip(doubts, results, strict=True):
            # A commit that waits for a standby is invisible for as long as all others wait too.
            if released is False and self.committing:
                left -= RETRY_PAUSE
            if self._claims.pop(claim.owner, None) and released is not True and left > 0:
                self._claims[claim.owner] = claim, left
