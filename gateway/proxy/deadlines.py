"""Time limits that almost never pass. A timer for each would cost a twentieth of a request."""

import asyncio
import math
from collections.abc import Callable
from time import monotonic
from typing import Self

_TICK = 0.02


class Deadline:
    """Like `asyncio.timeout`, to within a tick. `when` is on the monotonic clock.

    Given an `action`, it calls that and lets the block go on.
    """

    __slots__ = ("_action", "_cancelled", "_clock", "_task", "when")

    def __init__(self, clock: "Clock", seconds: float, action: Callable[[], None] | None = None):
        self.when = monotonic() + seconds
        self._clock = clock
        self._action = action
        self._cancelled = False

    def __enter__(self) -> Self:
        clock = self._clock
        self._task = None if self._action else asyncio.current_task(clock.loop)
        clock.deadlines.add(self)
        if not clock.ticking:
            clock.tick_later()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._clock.deadlines.discard(self)
        ours_alone = self._cancelled and self._task and not self._task.uncancel()
        if ours_alone and kind is asyncio.CancelledError:
            raise TimeoutError

    def expire(self) -> None:
        self._clock.deadlines.discard(self)
        if self._action:
            self._action()
        elif self._task:
            self._cancelled = self._task.cancel()

    def move(self, when: float) -> None:
        self.when = when

    def lift(self) -> None:
        self.move(math.inf)


class Clock:
    """Looks at all deadlines once a tick, while there are any."""

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self.deadlines: set[Deadline] = set()
        self.ticking = False

    def tick_later(self) -> None:
        self.ticking = True
        self.loop.call_later(_TICK, self._tick)

    def _tick(self) -> None:
        self.ticking, now = False, monotonic()
        if self.deadlines:
            self.tick_later()
        for deadline in [it for it in self.deadlines if it.when <= now]:
            deadline.expire()
