"""Opens the store that a URL or a path names."""

from orchestrator.messages.errors import InputError
from orchestrator.storage.base import Store
from orchestrator.storage.folder import FolderStore


def open_store(url: str, retry_timeout_s: float = 15.0) -> Store:
    """Returns the store without contacting it. An operation on a bucket is retried for about `retry_timeout_s`."""
    url = url.strip()
    if url.lower().startswith("s3://"):
        from orchestrator.storage.s3 import S3Store  # boto3 is slow to import.

        return S3Store(url, retry_timeout_s)
    if not url or "://" in url or url.lower().startswith("s3:"):
        raise InputError(
            f"{url!r:.200} is not a store. Give a folder or s3://bucket/prefix; for R2, GCS, B2 or MinIO "
            "also set ORCH_STORE_ENDPOINT."
        )
    return FolderStore(url)
