"""Which of its earlier saves a script calls its best. Nothing is unpickled."""

import json
import pickletools
import re
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import IO, Any

from trainers.worker.script_checkpoints.listing import Stamp

_MAX_JSON_BYTES = 200_000_000  # Trainer's state holds a line for each logged step.
_MAX_PICKLE_BYTES = 50_000_000  # It holds no tensor's values.
_MAX_DEPTH = 4
# Like Lightning's best_model_path, Trainer's best_model_checkpoint, or a script's best_epoch.
_KEY = re.compile(r"best(_?(model|ckpt|checkpoint|global))*(_?(path|file|dir|name|epoch|step|iter))?", re.IGNORECASE)
_MEMOISES, _RECALLS = ("PUT", "BINPUT", "LONG_BINPUT", "MEMOIZE"), ("GET", "BINGET", "LONG_BINGET")


@lru_cache(maxsize=256)
def best_named_in(path: Path, stamp: Stamp) -> frozenset[str | int]:
    """Returns the paths and numbers that a JSON file, or one of `torch.save`, holds under keys like `best_path`."""
    with suppress(OSError, ValueError, RecursionError, zipfile.BadZipFile):
        if path.suffix == ".json" and stamp.size <= _MAX_JSON_BYTES:
            return _of_best_keys(_json_items(json.loads(path.read_bytes()), _MAX_DEPTH))
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                for entry in archive.infolist():
                    if entry.filename.endswith("/data.pkl") and entry.file_size <= _MAX_PICKLE_BYTES:
                        with archive.open(entry) as pickled:
                            return _of_best_keys(_neighbours(pickled))
    return frozenset()


def _of_best_keys(items: Iterator[tuple[object, object]]) -> frozenset[str | int]:
    named = (value for key, value in items if isinstance(key, str) and _KEY.fullmatch(key))
    return frozenset(value for value in named if isinstance(value, str | int))


def _json_items(value: Any, depth: int) -> Iterator[tuple[object, object]]:
    for key, inner in value.items() if isinstance(value, dict) and depth else ():
        yield key, inner
        yield from _json_items(inner, depth - 1)


def _neighbours(pickled: IO[bytes]) -> Iterator[tuple[object, object]]:
    """Yields each value of a pickle with the one before it, which in a dict is its key."""
    memo, last = dict[object, object](), None
    for opcode, argument, _ in pickletools.genops(pickled):
        if opcode.name in _MEMOISES:
            memo[len(memo) if argument is None else argument] = last
        else:
            value = memo.get(argument) if opcode.name in _RECALLS else argument
            yield last, value
            last = value
