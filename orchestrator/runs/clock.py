"""Time and chance, behind one object so that a simulation can supply its own."""

import secrets
import time

from orchestrator.storage.base import Store


class Clock:
    """Books are kept by their store's clock, so that it does not matter which computer keeps them."""

    def __init__(self, store: Store | None = None) -> None:
        self._now = store.now if store else time.time

    def now(self) -> float:
        """Wall time, which unlike monotonic time also passes while a laptop sleeps."""
        return self._now()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def token(self) -> str:
        return secrets.token_hex(3)
