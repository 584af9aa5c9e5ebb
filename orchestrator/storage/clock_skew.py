"""Estimates how far another computer's clock is ahead of this computer's, from the timestamps on its replies."""

import time
from collections.abc import Callable
from contextlib import suppress
from email.utils import parsedate_to_datetime

_JUMP_S = 1.0


class ClockSkew:
    """Holds the estimate, `ahead_s`.

    The estimate starts at zero and moves only as far as a timestamp proves it wrong, so a clock that is right is never
    corrected.
    """

    def __init__(self, now: Callable[[], float] | None = None) -> None:
        self._now = now or (lambda: time.time())
        self.ahead_s = 0.0
        # This is the wall clock minus the monotonic clock at the last `needs_sample`. It changes when the wall clock is
        # set, or when this computer sleeps.
        self._booted_at: float | None = None

    def observe(self, timestamp: float, asked_at: float, resolution_s: float) -> None:
        """Updates the estimate from a timestamp that the other clock made between `asked_at` and now.

        The timestamp may have been rounded down by as much as `resolution_s`.
        """
        self.ahead_s = min(max(self.ahead_s, timestamp - self._now()), timestamp + resolution_s - asked_at)

    def observe_http_date(self, date: str | None, asked_at: float) -> None:
        """Updates the estimate from a reply's Date header. A missing or malformed header is ignored."""
        with suppress(ValueError, TypeError):
            self.observe(parsedate_to_datetime(date or "").timestamp(), asked_at, 1.0)

    def needs_sample(self) -> bool:
        """Returns True on the first call, and once after each jump of this computer's clock."""
        before, self._booted_at = self._booted_at, self._now() - time.monotonic()
        return before is None or abs(self._booted_at - before) > _JUMP_S
