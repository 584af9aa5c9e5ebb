"""The store's time, on which allowances are set, for a watchdog that has no key to the store."""

import contextlib
import http.client
import threading
import time
from email.utils import parsedate_to_datetime
from urllib.parse import urlsplit

WAIT_S = 5
RETRY_S = 30
JUMP_S = 2  # Also how close two clocks must be to count as the same.


class StoreClock:
    """Any answer is dated, a refusal too. Without one, this machine's own clock has to do."""

    def __init__(self, url: str | None) -> None:
        self._ahead_s = 0.0
        self._asked = threading.Event()
        if url:
            threading.Thread(target=self._follow, args=[url], daemon=True).start()
            self._asked.wait(WAIT_S)

    def now(self) -> float:
        return time.time() + self._ahead_s

    def _follow(self, url: str) -> None:
        """Asks again whenever this machine's clock is set, as it often is soon after a boot."""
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
    kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
    with contextlib.closing(kind(parts.netloc, timeout=WAIT_S)) as connection:
        connection.request("HEAD", "/")
        return parsedate_to_datetime(connection.getresponse().headers["Date"]).timestamp() + 0.5
