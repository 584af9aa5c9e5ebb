"""Decides whether to compress the next file, from the speeds of the link and the cores, and the price of egress."""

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

# Decoding takes this share of the time of encoding. A restore spends that time with training at a standstill.
_DECODING_SHARE = 1 / 3
# With fewer bytes than this, the timing shows the store's latency and not the link's speed.
_MEASURED_BYTES = 6 * FILE_BYTES
_FILES_REMEMBERED = 32


@dataclass(frozen=True)
class Rates:
    """Holds one rank's measured speeds, and the share of bytes that compression saves."""

    link_s_per_gb: float
    encoding_s_per_gb: float  # This is the speed with all of the rank's encoders at work.
    saved_share: float


def egress_s_per_gb(candidate: Candidate) -> float:
    """Returns the machine time that costs as much as saving and restoring a gigabyte.

    It is infinite if transfers cost money and the machine is free.
    """
    usd = candidate.transfer_usd(up_gb=1, down_gb=1)
    return math.inf if usd and not candidate.offer.usd_per_hour else candidate.offer.seconds_for(usd)


def compression_pays(rates: Rates, egress_s_per_gb: float) -> bool:
    """Returns whether compression is worth its time.

    Encoding runs beside the uploads, so it is free as long as the link is slower. The egress that it saves must pay for
    any time beyond that.
    """
    added_s = rates.encoding_s_per_gb * (1 + _DECODING_SHARE) - rates.link_s_per_gb
    return added_s <= 0 or added_s <= rates.saved_share * egress_s_per_gb


class _EncodedFile(NamedTuple):
    raw_bytes: int
    stored_bytes: int
    seconds: float


class _SentFile(NamedTuple):
    bytes: int
    seconds: float


class CompressionPolicy:
    """Measures a rank's encoding and uploads, and decides for each file whether to compress it. It is thread-safe."""

    def __init__(self, egress_s_per_gb: float, encoders: int) -> None:
        self.encoders, self._egress_s_per_gb = encoders, egress_s_per_gb
        self._encoded: deque[_EncodedFile] = deque(maxlen=_FILES_REMEMBERED)
        self._sent: deque[_SentFile] = deque(maxlen=_FILES_REMEMBERED)
        self._lock = threading.Lock()
        self._uploads_in_flight, self._changed_at, self._shared_link_s = 0, 0.0, 0.0

    def should_compress(self) -> bool:
        """Returns whether to compress the next file.

        Until the link is measured it says yes, which can cost only time.
        """
        with self._lock:
            sent_bytes, sent_s = sum(file.bytes for file in self._sent), sum(file.seconds for file in self._sent)
            raw, stored, seconds = map(sum, zip(_EncodedFile(0, 0, 0.0), *self._encoded, strict=True))
        if sent_bytes < _MEASURED_BYTES or not raw:
            return True
        rates = Rates(sent_s / sent_bytes * 1e9, seconds / raw * 1e9 / self.encoders, 1 - stored / raw)
        return compression_pays(rates, self._egress_s_per_gb)

    def record_encoding(self, raw_bytes: int, stored_bytes: int, seconds: float) -> None:
        with self._lock:
            self._encoded.append(_EncodedFile(raw_bytes, stored_bytes, seconds))

    @contextmanager
    def timing_upload(self, size: int) -> Iterator[None]:
        """Times an upload.

        Overlapping uploads share the time, so the measured speed does not depend on their number.
        """
        began_s = self._change_uploads(+1)
        try:
            yield
        finally:
            ended_s = self._change_uploads(-1)
        with self._lock:
            self._sent.append(_SentFile(size, ended_s - began_s))

    def _change_uploads(self, change: int) -> float:
        """Changes the count of uploads in flight. Returns a clock that advances by one upload's share of the time."""
        with self._lock:
            now = time.monotonic()
            self._shared_link_s += (
                (now - self._changed_at) / self._uploads_in_flight if self._uploads_in_flight else 0.0
            )
            self._uploads_in_flight, self._changed_at = self._uploads_in_flight + change, now
            return self._shared_link_s
