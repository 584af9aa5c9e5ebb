"""Whether to compress the next file, by how fast the link and the cores have been and by what egress costs."""

import math
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from orchestrator.runs.records.offers import Candidate
from trainers.checkpoint.spans import FILE_BYTES

_DECODING = 1 / 3  # Of the time that encoding takes. A restore pays it, with training at a standstill.
_MEASURED_BYTES = 6 * FILE_BYTES  # Less than this times the store's latency, and not the link.
_REMEMBERED = 32  # Files.


@dataclass(frozen=True)
class Rates:
    """One rank's."""

    link_s_per_gb: float
    encoding_s_per_gb: float
    """With all of its encoders at work."""
    saved_share: float


def egress_s_per_gb(candidate: Candidate) -> float:
    """The machine's time that costs as much as saving and restoring a gigabyte. One's own time is free."""
    usd = candidate.transfer_usd(up_gb=1, down_gb=1)
    return math.inf if usd and not candidate.offer.usd_per_hour else candidate.offer.seconds_for(usd)


def repays(rates: Rates, egress_s_per_gb: float) -> bool:
    """Encoding runs beside the uploads, so it is free as far as the link hides it. Egress must pay for the rest."""
    added_s = rates.encoding_s_per_gb * (1 + _DECODING) - rates.link_s_per_gb
    return added_s <= 0 or added_s <= rates.saved_share * egress_s_per_gb


class _Encoded(NamedTuple):
    raw_bytes: int
    stored_bytes: int
    seconds: float


class _Sent(NamedTuple):
    bytes: int
    seconds: float


class Gauge:
    """Measures a rank's saves, and answers for each file. For many threads."""

    def __init__(self, egress_s_per_gb: float, encoders: int) -> None:
        self.encoders, self._egress_s_per_gb = encoders, egress_s_per_gb
        self._encoded: deque[_Encoded] = deque(maxlen=_REMEMBERED)
        self._sent: deque[_Sent] = deque(maxlen=_REMEMBERED)
        self._lock = threading.Lock()
        self._sending, self._changed_at, self._each_s = 0, 0.0, 0.0

    def compresses(self) -> bool:
        """Until the link is known it does, since that can cost only time."""
        with self._lock:
            sent_bytes, sent_s = sum(each.bytes for each in self._sent), sum(each.seconds for each in self._sent)
            raw, stored, seconds = map(sum, zip(_Encoded(0, 0, 0.0), *self._encoded, strict=True))
        if sent_bytes < _MEASURED_BYTES or not raw:
            return True
        rates = Rates(sent_s / sent_bytes * 1e9, seconds / raw * 1e9 / self.encoders, 1 - stored / raw)
        return repays(rates, self._egress_s_per_gb)

    def encoded(self, raw_bytes: int, stored_bytes: int, seconds: float) -> None:
        with self._lock:
            self._encoded.append(_Encoded(raw_bytes, stored_bytes, seconds))

    @contextmanager
    def sending(self, size: int) -> Iterator[None]:
        """Uploads that overlap share the time, so the link's speed does not depend on how many there are."""
        began_s = self._count(+1)
        try:
            yield
        finally:
            ended_s = self._count(-1)
        with self._lock:
            self._sent.append(_Sent(size, ended_s - began_s))

    def _count(self, change: int) -> float:
        """The link's time that has gone to an upload which was always under way."""
        with self._lock:
            now = time.monotonic()
            self._each_s += (now - self._changed_at) / self._sending if self._sending else 0.0
            self._sending, self._changed_at = self._sending + change, now
            return self._each_s
