"""When a save is worth waiting for, and when a missed one is tried again. Pure but for the times passed in."""

from dataclasses import dataclass

_QUICK_S = 1.0  # Any save may take this long: skipping one that is about to end would help nobody.
_CREDIT_S = 15.0
_WAITING_SHARE = 0.05  # Beyond the credit, this share of the time may go to waiting for a slow store.
_MAX_BACKOFF_S = 60.0


@dataclass
class SavePace:
    save_s: float | None = None  # From `save` to the commit, for the last one that got there.
    unsaved_since: float | None = None
    retry_at: float | None = None
    failures: int = 0  # In a row.
    _started_at: float = 0.0
    _credit_s: float = _CREDIT_S
    _credit_at: float | None = None

    def started(self, now: float) -> None:
        self._started_at, self.retry_at = now, None
        if self.unsaved_since is None:
            self.unsaved_since = now

    def committed(self, now: float) -> None:
        self.save_s, self.unsaved_since, self.failures = now - self._started_at, None, 0

    def failed(self, now: float) -> None:
        self.failures += 1
        self.retry_at = now + min(2.0 ** min(self.failures, 10), _MAX_BACKOFF_S)

    def skipped(self, now: float) -> None:
        self.retry_at = self.retry_at or now

    def wait_s(self, now: float) -> float:
        """How long a save that is due may wait for the one in flight, before it is skipped."""
        until = max(now, self._started_at + _QUICK_S) + self._credit(now)
        hopeless = self.failures or self._started_at + (self.save_s or 0.0) > until
        return 0.0 if hopeless else until - now

    def waited(self, since: float, now: float) -> None:
        charged_s = max(0.0, now - max(since, self._started_at + _QUICK_S))
        self._credit_s, self._credit_at = max(0.0, self._credit(since) - charged_s), now

    def _credit(self, now: float) -> float:
        earned_s = 0.0 if self._credit_at is None else (now - self._credit_at) * _WAITING_SHARE
        return min(_CREDIT_S, self._credit_s + earned_s)
