"""Checks that a store can do all that a run will ask of it, before anything is rented."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from orchestrator.storage.base import Store, StoreDenied, StoreError, StoreFull, StoreUnavailable

PROBES = "_probes/"
_PROBE_BYTES = 200_000  # An object of this size is streamed, as checkpoints are.
_MULTIPART_PERMISSIONS = "s3:ListBucketMultipartUploads, s3:ListMultipartUploadParts and s3:AbortMultipartUpload"


def probe(store: Store) -> list[str]:
    """Tries every kind of request that orch makes, and returns a warning for each problem that affects only clean-up.

    Raises a StoreError if a run could not use the store, or would be billed for the checkpoints that it deletes.
    """
    folder = f"{PROBES}{secrets.token_hex(8)}/"
    key, data = folder + "probe", secrets.token_bytes(_PROBE_BYTES)
    store.put(key, data)
    try:
        _check(store, store.get(key) == data, "gave back other bytes than it was given")
        listed = [(entry.key, entry.size) for entry in store.list(folder)]
        _check(store, listed == [(key, len(data))], "does not list what was just written")
        with store.open_range(key, 1000, 2000) as stream:
            _check(store, stream.read(1000) == data[1000:2000], "cannot read a part of an object")
        warnings = _try_uploads(store, folder, key)
    except StoreError:
        with suppress(StoreError):
            store.with_retry_timeout(0).delete([key])
        raise
    store.delete([key])
    _check(store, not store.list(folder), "still lists what was just deleted")
    return warnings + _try_versions(store, folder)


def _check(store: Store, passed: bool, failure: str) -> None:
    if not passed:
        raise StoreError(f"{store.url} {failure}, so checkpoints would not be safe there. Use another store.")


def _try_uploads(store: Store, folder: str, key: str) -> list[str]:
    """Tries a multipart upload, and returns a warning if unfinished uploads cannot be listed or aborted.

    Large files are uploaded in parts, and the parts of a killed upload are billed until the upload is aborted.
    """
    if not store.url.startswith("s3://"):
        return []
    from orchestrator.storage.s3 import S3Store  # boto3 is slow to import.

    assert isinstance(store, S3Store)
    warnings: list[str] = []
    upload = store.begin_upload(key)
    try:
        part = store.put_part(upload, b"probe")
        with _warn_if_refused(store, warnings):
            store.unfinished(folder)
    except StoreError:
        with suppress(StoreError):
            store.with_retry_timeout(0).abort([upload])
        raise
    store.complete_upload(upload, [part])
    if not warnings:
        with _warn_if_refused(store, warnings):
            store.abort([store.begin_upload(key)])
    return warnings


@contextmanager
def _warn_if_refused(store: Store, warnings: list[str]) -> Iterator[None]:
    try:
        yield
    except (StoreUnavailable, StoreFull):
        raise
    except StoreError:
        warnings.append(
            f"{store.url} does not let these credentials list or abort unfinished uploads, so `orch gc` cannot free "
            f"the parts that a killed machine leaves, and they stay on the bill. Allow {_MULTIPART_PERMISSIONS}."
        )


def _try_versions(store: Store, folder: str) -> list[str]:
    """Raises StoreDenied if old versions remain of the probe's object, which was overwritten and then deleted.

    Returns a warning if the store fails to list versions.
    """
    try:
        with suppress(StoreDenied):
            if all(version.is_marker for version in store.old_versions(folder)):  # A delete marker is not billed.
                return []
    except StoreUnavailable:
        raise
    except StoreError as error:
        return [f"{store.url} cannot list old versions, so any that it keeps stay on the bill. {error}"]
    raise StoreDenied(
        f"{store.url} keeps old versions, and does not let these credentials delete them, so every deleted checkpoint "
        "would stay on the bill. Allow s3:ListBucketVersions and s3:DeleteObjectVersion, or use a bucket without "
        "versioning and object lock."
    )
