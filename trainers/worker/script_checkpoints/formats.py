"""Inspects a script's checkpoint files without loading or unpickling them.

It tells whether a file of a known format is complete, and which earlier save a file names as the best.
"""

import json
import pickletools
import re
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import IO, Any

from trainers.worker.script_checkpoints.listing import FileSignature

_TORCH_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".pkl", ".npz")
_MAX_JSON_BYTES = 100_000_000

# Trainer's state file is large, since it holds a line for each logged step.
_MAX_STATE_JSON_BYTES = 200_000_000
_MAX_PICKLE_BYTES = 50_000_000  # The pickle inside a `torch.save` file holds no tensor values, so it is small.
_MAX_DEPTH = 4
# This matches keys such as Lightning's best_model_path, Trainer's best_model_checkpoint, or a script's best_epoch.
_BEST_KEY = re.compile(
    r"best(_?(model|ckpt|checkpoint|global))*(_?(path|file|dir|name|epoch|step|iter))?", re.IGNORECASE
)
_MEMO_PUT_OPCODES, _MEMO_GET_OPCODES = ("PUT", "BINPUT", "LONG_BINPUT", "MEMOIZE"), ("GET", "BINGET", "LONG_BINGET")


def is_complete(path: Path) -> bool | None:
    """Returns whether a file is complete, judged by its header or trailer, or None if its format does not show that."""
    try:
        size = path.stat().st_size
        with path.open("rb") as file:
            head = file.read(8)
            if head.startswith(b"PK\x03\x04"):  # torch.save writes a zip file, whose directory comes last.
                return zipfile.is_zipfile(file)
            if path.suffix == ".safetensors":
                header_bytes = int.from_bytes(head, "little")
                header = json.loads(file.read(min(header_bytes, _MAX_JSON_BYTES)))
                ends = [entry["data_offsets"][1] for name, entry in header.items() if name != "__metadata__"]
                return bool(size == 8 + header_bytes + max(ends, default=0))
            if path.name == "trainer_state.json" and size < _MAX_JSON_BYTES:
                return isinstance(json.loads(head + file.read()), dict)
    except PermissionError:  # The commit warns of a file that cannot be read.
        return None
    except (OSError, ValueError, KeyError, TypeError, AttributeError, IndexError, RecursionError):
        return False
    return False if not size and path.suffix in _TORCH_SUFFIXES else None


@lru_cache(maxsize=256)
def best_named_in(path: Path, signature: FileSignature) -> frozenset[str | int]:
    """Returns the paths and numbers that a JSON or `torch.save` file holds under keys like `best_path`."""
    with suppress(OSError, ValueError, RecursionError, zipfile.BadZipFile):
        if path.suffix == ".json" and signature.size <= _MAX_STATE_JSON_BYTES:
            return _values_of_best_keys(_json_items(json.loads(path.read_bytes()), _MAX_DEPTH))
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                for entry in archive.infolist():
                    if entry.filename.endswith("/data.pkl") and entry.file_size <= _MAX_PICKLE_BYTES:
                        with archive.open(entry) as pickled:
                            return _values_of_best_keys(_adjacent_values(pickled))
    return frozenset()


def _values_of_best_keys(items: Iterator[tuple[object, object]]) -> frozenset[str | int]:
    values = (value for key, value in items if isinstance(key, str) and _BEST_KEY.fullmatch(key))
    return frozenset(value for value in values if isinstance(value, str | int))


def _json_items(value: Any, depth: int) -> Iterator[tuple[object, object]]:
    for key, inner in value.items() if isinstance(value, dict) and depth else ():
        yield key, inner
        yield from _json_items(inner, depth - 1)


def _adjacent_values(pickled: IO[bytes]) -> Iterator[tuple[object, object]]:
    """Yields each value of a pickle together with the value before it, which in a dict is its key."""
    memo, previous = dict[object, object](), None
    for opcode, argument, _ in pickletools.genops(pickled):
        if opcode.name in _MEMO_PUT_OPCODES:
            memo[len(memo) if argument is None else argument] = previous
        else:
            value = memo.get(argument) if opcode.name in _MEMO_GET_OPCODES else argument
            yield previous, value
            previous = value
