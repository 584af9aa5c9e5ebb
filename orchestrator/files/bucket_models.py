"""A model's folder in a bucket, read without downloading its weights."""

import hashlib
import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from orchestrator.messages.errors import InputError
from orchestrator.storage.base import Entry
from orchestrator.storage.open import open_store
from orchestrator.system.cache import cache_dir

_SAFETENSORS = re.compile(r"(?!adapter_|consolidated).+\.safetensors")
_PICKLED = re.compile(r"pytorch_model.*\.bin")
_SETTINGS = re.compile(
    r"(.*_)?config\.json|.*\.index\.json|.*(tokenizer|vocab|chat_template).*\.(json|txt)|merges\.txt|tekken\.json"
    r"|special_tokens_map\.json|added_tokens\.json|.*\.(jinja|model|tiktoken)"
)
_BESIDE_A_MODEL = re.compile(r"(train|training|trainer|eval|run|wandb|deepspeed|ds|axolotl)_.*")


def defining_files(names: Iterable[str]) -> list[str]:
    """Returns the files of a folder that decide how its model behaves, without notes, results or training state."""
    names = sorted(names)
    weights = [*filter(_SAFETENSORS.fullmatch, names)] or [*filter(_PICKLED.fullmatch, names)]
    return [
        name for name in names if name in weights or (_SETTINGS.fullmatch(name) and not _BESIDE_A_MODEL.match(name))
    ]


def in_bucket(location: str) -> bool:
    return location.lower().startswith("s3://")


@cache
def entries(location: str) -> dict[str, Entry]:
    """Asks once in a process."""
    found = {entry.key: entry for entry in open_store(location).list("") if "/" not in entry.key}
    if not found:
        raise InputError(f"{location} holds no files. Give the folder that has the model's config.json.")
    return found


def version(location: str) -> str:
    """Returns a digest that changes with any file that defines the model, and with no other."""
    return _digest(entries(location)[name] for name in defining_files(entries(location)))


def has_version(location: str, pinned: str, pinned_at: float) -> bool:
    """orch 0.1.0 pinned every file of the folder. Its digest still holds if only other files were added since."""
    found = entries(location)
    defining = defining_files(found)
    earlier = (entry for name, entry in found.items() if name in defining or entry.modified_at <= pinned_at)
    return pinned in (version(location), _digest(earlier), _digest(found.values()))


def _digest(chosen: Iterable[Entry]) -> str:
    files = sorted((entry.key, entry.size, entry.version) for entry in chosen)
    return hashlib.sha256(ascii(files).encode()).hexdigest()[:24]


def cached_copy(location: str, name: str) -> Path | None:
    if name not in entries(location):
        return None
    if not (path := cache_dir(f"models/{_digest(entries(location).values())}") / name).is_file():
        open_store(location).get_file(name, path)
    return path


def read_range(location: str, name: str, start: int, count: int) -> bytes:
    stop = min(start + count, entries(location)[name].size)
    if stop <= start:
        return b""
    with open_store(location).open_range(name, start, stop) as stream:
        return stream.read(stop - start)
