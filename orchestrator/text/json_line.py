"""Writes any value that a data file can hold as one line of strict JSON."""

import base64
import json
import math
from typing import Any


def as_json_line(value: Any) -> bytes:
    """Returns strict JSON. Bytes become base64, NaN becomes null, and dates and other values become text."""

    def as_text(other: Any) -> str:
        return base64.b64encode(other).decode() if isinstance(other, bytes) else str(other)

    text = json.dumps(_finite(value), ensure_ascii=False, default=as_text)
    return text.encode(errors="backslashreplace") + b"\n"  # A lone surrogate then gets JSON's own escape.


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
