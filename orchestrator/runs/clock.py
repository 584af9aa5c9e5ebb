"""The time, sleeping and random tokens, behind one object so that a simulation can supply its own."""

import secrets
import time

from orchestrator.storage.base import Store


class Clock:
    """Tells the store's time, so that a run's recorded times do not depend on which computer records them.

    Without a store, it tells this computer's time.
    """

    def __init__(self, store: Store | None = None) -> None:
        self._now = store.now if store else time.time

    def now(self) -> float:
        """Returns wall time, which unlike monotonic time also passes while a laptop sleeps."""
        return self._now()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def token(self) -> str:
        return secrets.token_hex(3)
