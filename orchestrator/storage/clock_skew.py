"""How far another computer's clock is ahead of this one's, from the stamps on its answers."""

import time
from collections.abc import Callable
from contextlib import suppress
from email.utils import parsedate_to_datetime

_JUMP_S = 1.0


class Skew:
    """Stays where it is until an answer disproves it, so a clock that is right is never corrected."""

    def __init__(self, now: Callable[[], float] | None = None) -> None:
        self._now = now or (lambda: time.time())
        self.ahead_s = 0.0
        self._booted_at: float | None = None  # By the wall clock, when last asked. It moves if that is set, or sleeps.

    def saw(self, stamp: float, asked_at: float, resolution_s: float) -> None:
        """The stamp was made between `asked_at` and now, and rounded down to `resolution_s`."""
        self.ahead_s = min(max(self.ahead_s, stamp - self._now()), stamp + resolution_s - asked_at)

    def saw_http_date(self, date: str | None, asked_at: float) -> None:
        with suppress(ValueError, TypeError):
            self.saw(parsedate_to_datetime(date or "").timestamp(), asked_at, 1.0)

    def needs_asking(self) -> bool:
        """True at first, and once after each time that this computer's clock has jumped."""
        before, self._booted_at = self._booted_at, self._now() - time.monotonic()
        return before is None or abs(self._booted_at - before) > _JUMP_S
