"""What a rank has used since it last said so: downloads, and GPU memory."""

import sys
import time
from pathlib import Path
from typing import Any

from orchestrator.storage.folder_sync import folder_bytes

_COUNT_EVERY_S = 30.0


class RankUsage:
    def __init__(self) -> None:
        self._cached_bytes, self._counted_at, self._peak_gib = 0, 0.0, 0.0

    def new_download_bytes(self, cache: Path) -> int:
        if time.monotonic() - self._counted_at <= _COUNT_EVERY_S:
            return 0
        self._counted_at = time.monotonic()
        grown = max(0, folder_bytes(cache) - self._cached_bytes)
        self._cached_bytes += grown
        return grown

    def new_peak(self) -> dict[str, float]:
        torch: Any = sys.modules.get("torch")
        peak_gib = torch.cuda.max_memory_reserved() / 2**30 if torch and torch.cuda.is_initialized() else 0.0
        grown, self._peak_gib = peak_gib > self._peak_gib, max(peak_gib, self._peak_gib)
        return {"peak_gib_per_gpu": peak_gib} if grown else {}
