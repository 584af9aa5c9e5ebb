"""Turns what the job prints into a log of whole lines, with secrets redacted and the volume limited."""

import re
import threading
import time
from collections import deque
from collections.abc import Callable

from orchestrator.text.cleaning import REDACTED, Redactor, strip_control_codes
from orchestrator.text.secrets import PRIVATE_KEY

_MAX_LINE_BYTES = 65_536
_PROGRESS_BAR_EVERY_S = 10.0
# A token bucket limits the log's volume.
_BURST_BYTES, _BYTES_PER_S = 20_000_000, 50_000
_TAIL_LINES = 300
_KEY_LINE = re.compile(r"\s*+([A-Za-z0-9+/=]*|(Proc-Type|DEK-Info): \S+)\s*")


class JobLog:
    """Takes the job's raw output through `write`, from one thread, and the worker's own messages from any thread."""

    def __init__(self, redact: Redactor, sink: Callable[[bytes], bool]) -> None:
        self._redact, self._sink = redact, sink
        self._lock = threading.Lock()
        self._partial_line = b""
        self._overlong = self._in_private_key = False
        self._tail: deque[str] = deque(maxlen=_TAIL_LINES)
        self._credit_bytes, self._credited_at = float(_BURST_BYTES), time.monotonic()
        self._bar_logged_at = 0.0
        self._dropped_lines = 0
        self.bytes_seen = 0

    def write(self, data: bytes) -> None:
        """Takes the next bytes of the job's output. Empty bytes mark its end."""
        self.bytes_seen += len(data)
        *lines, self._partial_line = (self._partial_line + (data or b"\n" * bool(self._partial_line))).split(b"\n")
        if self._overlong and lines:
            lines, self._overlong = lines[1:], False
        for line in lines:
            self._add_job_line(line.rstrip(b"\r").rpartition(b"\r")[2])
        # A progress bar redraws itself after a carriage return and ends no line for hours.
        drawn, _, current = self._partial_line.rstrip(b"\r").rpartition(b"\r")
        if drawn and not self._overlong:
            self._partial_line = current + b"\r" * self._partial_line.endswith(b"\r")
            if time.monotonic() - self._bar_logged_at > _PROGRESS_BAR_EVERY_S:
                self._bar_logged_at = time.monotonic()
                self._add_job_line(drawn.rpartition(b"\r")[2])
        if self._overlong or len(self._partial_line) > _MAX_LINE_BYTES + self._redact.longest:
            if not self._overlong:
                self._add_job_line(self._partial_line)
            self._partial_line, self._overlong = b"", True
        if not data:
            self._send(None)

    def write_message(self, text: str) -> None:
        self._send(self._redact(f"orch: {text}"))

    def tail(self) -> str:
        """Returns the job's last lines, including those that were left out of the log."""
        with self._lock:
            return "\n".join(self._tail)

    def forget_tail(self) -> None:
        with self._lock:
            self._tail.clear()

    def _add_job_line(self, raw: bytes) -> None:
        text = strip_control_codes(raw.decode(errors="replace"))
        continues_key = self._in_private_key and bool(_KEY_LINE.fullmatch(text[:200]))
        self._in_private_key = continues_key or bool(PRIVATE_KEY.search(text) and "-----END" not in text)
        line = REDACTED if continues_key else self._redact(text)
        # The cut comes before the end, where the start of a secret could have escaped redaction.
        if len(raw) > _MAX_LINE_BYTES:
            line = line[: max(0, min(_MAX_LINE_BYTES, len(line) - self._redact.longest))] + " [cut]"
        now = time.monotonic()
        with self._lock:
            self._tail.append(line[:2000])
            self._credit_bytes = min(_BURST_BYTES, self._credit_bytes + (now - self._credited_at) * _BYTES_PER_S)
            self._credited_at = now
            if self._credit_bytes < (_BYTES_PER_S if self._dropped_lines else len(line)):
                self._dropped_lines += 1
                return
            self._credit_bytes -= len(line) + 1
        self._send(line)

    def _send(self, line: str | None) -> None:
        with self._lock:
            if self._dropped_lines and self._sink(
                f"orch: {self._dropped_lines:,} lines of output were left out.\n".encode()
            ):
                self._dropped_lines = 0
            if line is not None and not self._sink(line.encode(errors="replace") + b"\n"):
                self._dropped_lines += 1
