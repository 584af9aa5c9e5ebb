"""Decides how long to wait for a slow save, and when to try a missed one again. The caller passes in every time."""

from dataclasses import dataclass

# Any save may take this long, since skipping a save for one that is about to end would help nobody.
_QUICK_S = 1.0
_CREDIT_S = 15.0  # Training may wait for slow saves for up to this long at a time.
# Spent credit grows back at this rate, which limits the share of time that goes to waiting.
_WAITING_SHARE = 0.05
_MAX_BACKOFF_S = 60.0


@dataclass
class SaveTiming:
    """Tracks the times of one rank's saves."""

    save_s: float | None = None  # The last committed save took this long.
    unsaved_since: float | None = None
    retry_at: float | None = None
    failures: int = 0  # This counts the failures since the last commit.
    _started_at: float = 0.0
    _credit_s: float = _CREDIT_S
    _credit_at: float | None = None

    def record_start(self, now: float) -> None:
        self._started_at, self.retry_at = now, None
        if self.unsaved_since is None:
            self.unsaved_since = now

    def record_commit(self, now: float) -> None:
        self.save_s, self.unsaved_since, self.failures = now - self._started_at, None, 0

    def record_failure(self, now: float) -> None:
        self.failures += 1
        self.retry_at = now + min(2.0 ** min(self.failures, 10), _MAX_BACKOFF_S)

    def record_skip(self, now: float) -> None:
        self.retry_at = self.retry_at or now

    def wait_s(self, now: float) -> float:
        """Returns how long a save that is due may wait for the save in flight, before it is skipped."""
        until = max(now, self._started_at + _QUICK_S) + self._credit(now)
        hopeless = self.failures or self._started_at + (self.save_s or 0.0) > until
        return 0.0 if hopeless else until - now

    def record_wait(self, since: float, now: float) -> None:
        charged_s = max(0.0, now - max(since, self._started_at + _QUICK_S))
        self._credit_s, self._credit_at = max(0.0, self._credit(since) - charged_s), now

    def _credit(self, now: float) -> float:
        earned_s = 0.0 if self._credit_at is None else (now - self._credit_at) * _WAITING_SHARE
        return min(_CREDIT_S, self._credit_s + earned_s)
