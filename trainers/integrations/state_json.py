"""Converts a `state_dict()` to JSON plus named tensors, and back, without pickle."""

import base64
import math
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from orchestrator.messages.errors import InputError

_SEQUENCES: dict[str, type] = {"tuple": tuple, "set": set, "frozenset": frozenset}


def to_json(value: Any, path: str, tensor_to_json: Callable[[str, torch.Tensor], Any]) -> Any:
    """Returns a value as JSON. Lists and plain values stay as they are, and anything else becomes `{kind: content}`."""

    def items(values: Any) -> list[Any]:
        return [to_json(item, f"{path}.{index}", tensor_to_json) for index, item in enumerate(values)]

    if isinstance(value, torch.Tensor):
        return {"tensor": tensor_to_json(path, value)}
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject and value.dtype.names is None:
        kind = "array" if isinstance(value, np.ndarray) else "scalar"
        return {kind: [value.dtype.str, list(value.shape), _base64(value.tobytes())]}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": repr(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Mapping):
        values = [to_json(item, f"{path}.{key}", tensor_to_json) for key, item in value.items()]
        pairs = [list(pair) for pair in zip(items(value), values, strict=True)]
        return {"counter" if isinstance(value, Counter) else "dict": pairs}
    if isinstance(value, list):
        return items(value)
    if isinstance(value, bytes):
        return {"bytes": _base64(value)}
    if isinstance(value, range):
        return {"range": [value.start, value.stop, value.step]}
    for kind, sequence in _SEQUENCES.items():
        if isinstance(value, sequence):
            return {kind: items(value)}
    raise InputError(
        f"Cannot checkpoint {path}, a {type(value).__name__}. State may hold tensors, arrays, numbers, strings, "
        "and lists and dicts of them: nothing is pickled."
    )


def from_json(tree: Any, tensor_from_json: Callable[[Any], torch.Tensor]) -> Any:
    if isinstance(tree, list):
        return [from_json(item, tensor_from_json) for item in tree]
    if not isinstance(tree, dict):
        return tree
    ((kind, content),) = tree.items()
    match kind:
        case "tensor":
            return tensor_from_json(content)
        case "array" | "scalar":
            array = np.frombuffer(base64.b64decode(content[2]), content[0]).reshape(content[1]).copy()
            return array if kind == "array" else array[()]
        case "float":
            return float(content)
        case "bytes":
            return base64.b64decode(content)
        case "range":
            return range(*content)
        case "dict" | "counter":
            mapping = dict(from_json(content, tensor_from_json))
            return mapping if kind == "dict" else Counter(mapping)
    return _SEQUENCES[kind](from_json(content, tensor_from_json))


def to_inline(path: str, tensor: torch.Tensor) -> Any:
    """Encodes a small tensor as JSON, so that it needs no separate storage."""
    data = tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()
    return [str(tensor.dtype).removeprefix("torch."), list(tensor.shape), _base64(data)]


def from_inline(content: Any) -> torch.Tensor:
    dtype, shape, text = content
    tensor = torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
    tensor.reshape(-1).view(torch.uint8).numpy()[:] = np.frombuffer(base64.b64decode(text), np.uint8)
    return tensor


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()
