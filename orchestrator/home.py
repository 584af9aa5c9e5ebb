"""Files on this computer: where orch keeps what it can make again, and how it replaces one."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from platformdirs import user_cache_path

PARTIAL = ".orch-partial"


def cache_dir(topic: str) -> Path:
    folder = Path(os.environ.get("ORCH_CACHE") or user_cache_path("orch")) / topic
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a file to write, which then takes the place of `path`. So that appears whole or not at all."""
    partial = path.with_name(f".{secrets.token_hex(6)}{PARTIAL}")
    try:
        yield partial
        partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()


def replace_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")
