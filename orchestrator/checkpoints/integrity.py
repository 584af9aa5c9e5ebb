"""Reads a checkpoint's files, and checks them against the sizes and hashes in its manifest."""

from collections.abc import Callable
from typing import TypeVar

import xxhash
from tenacity import Retrying, retry_if_exception_type, stop_after_attempt

from orchestrator.checkpoints.manifest import Damaged, File, Manifest
from orchestrator.storage.base import Missing, Store
from orchestrator.system.threads import in_parallel

T = TypeVar("T")


def read_with_retry(name: str, read: Callable[[], T]) -> T:
    """Calls `read` again if it finds damage, since bytes can be corrupted in transit. A missing file is damage too."""
    try:
        return Retrying(retry=retry_if_exception_type(Damaged), stop=stop_after_attempt(2), reraise=True)(read)
    except Missing as error:
        raise Damaged(f"{name} is missing") from error


def stream_file(store: Store, key: str, file: File, sink: Callable[[bytes], object]) -> None:
    """Passes a file's bytes to `sink`, and then raises Damaged if their size or hash was wrong."""
    digest, size = xxhash.xxh3_128(), 0
    with store.open(key) as stream:
        while size <= file.size and (chunk := stream.read(1 << 20)):
            digest.update(chunk)
            size += len(chunk)
            sink(chunk)
    if size != file.size or digest.hexdigest() != file.xxh3:
        raise Damaged(f"{file.name} does not match its hash")


def read_file(store: Store, manifest: Manifest, file: File) -> bytes:
    def read() -> bytes:
        chunks: list[bytes] = []
        stream_file(store, manifest.key(file.name), file, chunks.append)
        return b"".join(chunks)

    return read_with_retry(file.name, read)


def verify(store: Store, manifest: Manifest, on_read: Callable[[int], object] = lambda size: None) -> str | None:
    """Hashes every file, and returns what is wrong or None.

    A store that cannot be read raises, as that is not damage.
    """

    def check(file: File) -> None:
        key = manifest.key(file.name)
        read_with_retry(file.name, lambda: stream_file(store, key, file, lambda chunk: on_read(len(chunk))))

    try:
        in_parallel(check, manifest.files)
    except Damaged as error:
        return str(error)
    return None
