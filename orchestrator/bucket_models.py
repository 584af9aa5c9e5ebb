"""A model's folder in a bucket, read without downloading its weights."""

import hashlib
from functools import cache
from pathlib import Path

from orchestrator.errors import InputError
from orchestrator.home import cache_dir
from orchestrator.runs.store import Entry, open_store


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
    """Changes with any of its files."""
    files = sorted((name, entry.size, entry.version) for name, entry in entries(location).items())
    return hashlib.sha256(ascii(files).encode()).hexdigest()[:24]


def cached_copy(location: str, name: str) -> Path | None:
    if name not in entries(location):
        return None
    if not (path := cache_dir(f"models/{version(location)}") / name).is_file():
        open_store(location).get_file(name, path)
    return path


def read_range(location: str, name: str, start: int, count: int) -> bytes:
    stop = min(start + count, entries(location)[name].size)
    if stop <= start:
        return b""
    with open_store(location).open_range(name, start, stop) as stream:
        return stream.read(stop - start)
