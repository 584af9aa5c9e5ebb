"""Tells the time by the store's clock, on which allowances are set, for a watchdog that has no key to the store."""

import contextlib
import http.client
import threading
import time
from email.utils import parsedate_to_datetime
from urllib.parse import urlsplit

WAIT_S = 5
RETRY_S = 30
JUMP_S = 2  # A larger change means that the clock was set. Two clocks this close also count as equal.


class StoreClock:
    """Follows the Date header of the store's replies, which even a denied request gets.

    Until the store replies, or if `url` is None, this machine's own clock is used.
    """

    def __init__(self, url: str | None) -> None:
        self._ahead_s = 0.0
        self._asked = threading.Event()
        if url:
            threading.Thread(target=self._follow, args=[url], daemon=True).start()
            self._asked.wait(WAIT_S)

    def now(self) -> float:
        return time.time() + self._ahead_s

    def _follow(self, url: str) -> None:
        """Reads the store's time, and again whenever this machine's clock is set, as it often is soon after a boot."""
        while True:
            booted_at, answered = time.time() - time.monotonic(), False
            with contextlib.suppress(OSError, ValueError, TypeError, http.client.HTTPException):
                ahead_s = _date_at(url) - time.time()
                self._ahead_s, answered = ahead_s if abs(ahead_s) > JUMP_S else 0.0, True
            self._asked.set()
            time.sleep(0 if answered else RETRY_S)
            while answered and abs(time.time() - time.monotonic() - booted_at) < JUMP_S:
                time.sleep(0.2)


def _date_at(url: str) -> float:
    parts = urlsplit(url)
    connection_class = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
    with contextlib.closing(connection_class(parts.netloc, timeout=WAIT_S)) as connection:
        connection.request("HEAD", "/")
        # The header is rounded down to a whole second, so half a second is added.
        return parsedate_to_datetime(connection.getresponse().headers["Date"]).timestamp() + 0.5
