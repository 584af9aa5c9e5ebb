"""Implements a store in an S3 bucket, or in any service that speaks S3's protocol."""

import copy
import os
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, TypeVar, cast

from botocore.credentials import Credentials
from botocore.exceptions import NoCredentialsError
from botocore.response import StreamingBody
from tenacity import (
    Retrying,
    retry_if_exception,
    retry_if_exception_type,
    stop_after_attempt,
    stop_after_delay,
    wait_random_exponential,
)

from orchestrator.messages.errors import InputError
from orchestrator.storage.base import (
    Entry,
    Missing,
    OldVersion,
    Store,
    StoreDenied,
    StoreError,
    StoreUnavailable,
    UnfinishedUpload,
    check_key,
    disk_errors,
)
from orchestrator.storage.s3_client import Clients
from orchestrator.storage.s3_errors import RangePastEnd, as_store_errors, is_unexplained_denial
from orchestrator.storage.s3_streams import Download, Overwritten, Upload
from orchestrator.storage.s3_versions import WrittenVersions, old_versions_in, translate_for_gcs, version_in
from orchestrator.storage.site import Service, service_at
from orchestrator.system.threads import in_parallel

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

T = TypeVar("T")
Target = dict[str, str]  # This holds an object's full `Key` in the bucket, and optionally a `VersionId`.
Part = dict[str, object]  # This holds the `PartNumber` and `ETag` of one part of a multipart upload.

PART_BYTES = 32 << 20
_MAX_PARTS = 10_000
_PAGE = 1000  # S3 lists or deletes at most this many keys in one request.
# A body up to this size is sent with the headers, which saves the round trip of `Expect: 100-continue`.
_SMALL_BYTES = 1 << 17
_SINGLE_DELETES = 8  # Up to this many keys are deleted by parallel requests, and more are deleted in batches.
# Tensors, data shards and logs are numerous and never overwritten, so their versions are not tracked.
_WRITTEN_ONCE = (".bin", ".zst")


class S3Store(Store):
    """Keeps objects under a prefix in a bucket. Where the bucket has versioning, it deletes old versions too."""

    def __init__(self, url: str, retry_timeout_s: float) -> None:
        self.bucket, *names = url[len("s3://") :].split("/")
        if not re.fullmatch(r"[\w.-]{1,255}", self.bucket, re.ASCII) or {".", ".."} & set(names):
            raise InputError(f"{url!r:.200} is not a store. Give s3://bucket or s3://bucket/prefix.")
        self.prefix = "".join(f"{name}/" for name in names if name)
        self.url = f"s3://{self.bucket}/{self.prefix}".rstrip("/")
        self._retry_timeout_s = retry_timeout_s
        self._clients = Clients()
        self._written = WrittenVersions()

    @property
    def client(self) -> "S3Client":
        client = self._clients.get(timeout_s=5.0 if self._retry_timeout_s <= 10 else 30.0)
        if service_at(client.meta.endpoint_url) == "gcs":
            translate_for_gcs(client)
        return client

    @property
    def service(self) -> Service:
        return service_at(self.client.meta.endpoint_url)

    def credentials(self) -> Credentials | None:
        return self.call("", self._clients.credentials)

    def now(self) -> float:
        if self._clients.skew.needs_sample():
            with suppress(StoreError):  # An error reply has a Date header too. Every later reply also updates the skew.
                self.with_retry_timeout(0)._request("_clock", "head_object")
        return time.time() + self._clients.skew.ahead_s

    def with_retry_timeout(self, retry_timeout_s: float) -> "S3Store":
        view = copy.copy(self)
        view._retry_timeout_s = retry_timeout_s
        return view

    def put(self, key: str, data: bytes | memoryview) -> None:
        view = memoryview(data).cast("B") if len(data) else memoryview(b"")
        body = partial(bytes if len(view) <= _SMALL_BYTES else Upload.of_memory, view)
        self._write_and_prune(key, lambda: self._send(key, "put_object", body))

    def put_file(self, key: str, path: Path) -> None:
        with disk_errors(path):
            size = path.stat().st_size
        if size <= PART_BYTES:
            self._write_and_prune(key, lambda: self._send_file(key, "put_object", path, 0, size))
        else:
            self._write_and_prune(key, lambda: self._put_parts(key, path, size))

    def retry_false_denials(self, write: Callable[[], T]) -> T:
        """Calls `write`, up to three times if it is denied by a server that may be MinIO.

        MinIO answers AccessDenied when a concurrent delete removes a folder that it has just made for the object. It
        then loses the parts of a multipart upload too, so `write` must make the whole upload and not one request.
        """
        retry = retry_if_exception(lambda error: is_unexplained_denial(error) and self.service == "other")
        return Retrying(retry=retry, stop=stop_after_attempt(3), reraise=True)(write)

    def _write_and_prune(self, key: str, write: Callable[[], Any]) -> None:
        """Calls `write`, and deletes the version that it replaces. If that deletion fails, `orch gc` does it later."""
        previous = self._written.pop(key)
        if not (version := version_in(self.retry_false_denials(write))):
            return
        self._written.is_versioned = True
        if key.endswith(_WRITTEN_ONCE):
            return
        self._written.remember(key, version)
        without_retries = self.with_retry_timeout(0)
        with suppress(StoreError):
            if previous is None:  # Another process may have written this key before.
                without_retries.delete_versions(
                    [old_version for old_version in without_retries.old_versions(key) if old_version.key == key]
                )
            elif previous != version:
                without_retries.delete_versions([OldVersion(key, 0, previous)])

    def _put_parts(self, key: str, path: Path, size: int) -> Any:
        part_bytes = max(PART_BYTES, -(-size // _MAX_PARTS))  # R2 requires all parts but the last to be one size.
        upload = self.begin_upload(key)

        def send(start: int) -> Part:
            number, length = start // part_bytes + 1, min(part_bytes, size - start)
            reply = self._send_file(
                key, "upload_part", path, start, length, UploadId=upload.upload_id, PartNumber=number
            )
            return {"PartNumber": number, "ETag": reply["ETag"]}

        try:
            return self.complete_upload(upload, in_parallel(send, range(0, size, part_bytes)))
        except BaseException:
            with suppress(StoreError):  # If the abort fails, `orch gc` does it later.
                self.with_retry_timeout(0).abort([upload])
            raise

    def begin_upload(self, key: str) -> UnfinishedUpload:
        return UnfinishedUpload(key, 0, self._request(key, "create_multipart_upload")["UploadId"])

    def put_part(self, upload: UnfinishedUpload, data: bytes, number: int = 1) -> Part:
        reply = self._send(upload.key, "upload_part", lambda: data, UploadId=upload.upload_id, PartNumber=number)
        return {"PartNumber": number, "ETag": reply["ETag"]}

    def complete_upload(self, upload: UnfinishedUpload, parts: Sequence[Part]) -> Any:
        key = upload.key
        try:
            return self._request(
                key, "complete_multipart_upload", UploadId=upload.upload_id, MultipartUpload={"Parts": parts}
            )
        except Missing:  # A retry finds no upload if the first try succeeded and only its answer was lost.
            # The ETag of a multipart object ends with its number of parts.
            if not (head := self._request(key, "head_object"))["ETag"].strip('"').endswith(f"-{len(parts)}"):
                raise
            return head

    def open(self, key: str) -> BinaryIO:
        return self._download(key, 0, None)

    def open_range(self, key: str, start: int, stop: int) -> BinaryIO:  # type: ignore[override]
        return self._download(key, start, stop)

    def get(self, key: str, max_bytes: int | None = None) -> bytes:
        retrying = Retrying(retry=retry_if_exception_type(Overwritten), stop=stop_after_attempt(3), reraise=True)
        return retrying(super().get, key, max_bytes)

    def _download(self, key: str, start: int, stop: int | None) -> BinaryIO:
        def request(position: int) -> tuple[StreamingBody, str] | None:
            if stop is not None and position >= stop:
                return None
            byte_range = {"Range": f"bytes={position}-{'' if stop is None else stop - 1}"} if position or stop else {}
            with suppress(RangePastEnd), as_store_errors(f"{self.url}/{key}"):
                reply = self.client.get_object(**self._bucket_and_key(key), **byte_range)  # type: ignore[arg-type]
                if position and not reply.get("ContentRange"):
                    reply["Body"].close()
                    raise StoreError(f"The store sent all of {self.url}/{key} when asked for a range of it.")
                return reply["Body"], reply.get("ETag", "")
            return None

        stream = Download(request, partial(self.call, key), start)
        stream.read(0)  # A missing key fails here, not at the first read.
        return cast(BinaryIO, stream)

    def list(self, prefix: str, after: str = "") -> Sequence[Entry]:
        start = {"StartAfter": self.prefix + after} if after else {}
        return [
            Entry(item["Key"].removeprefix(self.prefix), item["Size"], item["LastModified"].timestamp(), item["ETag"])
            for page in self._object_pages(prefix, **start)
            for item in page.get("Contents", [])
            if not item["Key"].endswith("/")  # Web consoles make such empty objects to show a folder.
        ]

    def folders(self, prefix: str) -> Sequence[str]:
        return _folder_names(self._object_pages(prefix, Delimiter="/"))

    def _object_pages(self, prefix: str, **options: str) -> Iterator[Any]:
        options |= {"Prefix": self.prefix + check_key(prefix, folder=True)}
        return self._pages(prefix, "list_objects_v2", ["ContinuationToken"], MaxKeys=_PAGE, **options)

    def delete(self, keys: Iterable[str]) -> None:
        """Deletes the keys, and then their old versions.

        The plain deletion comes first, since it needs the fewest permissions and hides all of a key's versions at once.
        """
        deleted_keys = {check_key(key) for key in keys}
        self._delete_all([{"Key": self.prefix + key} for key in sorted(deleted_keys)])
        # Other services are always checked, since MinIO does not report a delete marker while versioning is suspended.
        if not (self._keeps_versions() or self.service == "other"):
            return
        keys_by_folder = defaultdict(list)
        for key in deleted_keys:
            self._written.pop(key)
            keys_by_folder[key.rpartition("/")[0]].append(key)
        # Each folder is listed separately, since a worker's credentials may list only within their own folders.
        prefixes = [os.path.commonprefix(names) for names in keys_by_folder.values()]  # noqa: RUF071
        # `probe` checked before the launch that this works, and `orch gc` frees what an outage leaves.
        with suppress(StoreError):
            listed = chain.from_iterable(in_parallel(self.old_versions, prefixes))
            self.delete_versions(sorted({version for version in listed if version.key in deleted_keys}))

    def _keeps_versions(self) -> bool:
        """Returns whether the bucket may keep old versions. Every B2 bucket does, and GCS's replies do not tell."""
        return self._written.is_versioned or self.service in ("b2", "gcs")

    def old_versions(self, prefix: str) -> Sequence[OldVersion]:
        return [*old_versions_in(self._version_pages(prefix), self.prefix)]

    def folders_with_versions(self) -> Sequence[str]:
        return _folder_names(self._version_pages("", Delimiter="/"))

    def _version_pages(self, prefix: str, **options: str) -> Iterator[Any]:
        if self.service == "r2":  # R2 has no versioning.
            return
        markers = ["KeyMarker", "VersionIdMarker"]
        try:
            yield from self._pages(prefix, "list_object_versions", markers, Prefix=self.prefix + prefix, **options)
        except StoreUnavailable:
            raise
        except StoreError:  # A bucket without versioning need not support or allow this request.
            if self._keeps_versions():
                raise

    def delete_versions(self, versions: Sequence[OldVersion]) -> None:
        for is_marker in (False, True):  # Delete markers go last, so that content that cannot be deleted stays hidden.
            chosen = (version for version in versions if version.is_marker == is_marker)
            self._delete_all([{"Key": self.prefix + version.key, "VersionId": version.id} for version in chosen])

    def _delete_all(self, objects: Sequence[Target]) -> None:
        if len(objects) > _SINGLE_DELETES and self.service != "gcs":  # GCS has no batch deletion.
            objects = [
                target
                for start in range(0, len(objects), _PAGE)
                for target in self._delete_batch(objects[start : start + _PAGE])
            ]
        in_parallel(self._delete_one, objects)

    def _delete_batch(self, objects: Sequence[Target]) -> Sequence[Target]:
        """Deletes objects with one request, and returns the objects that must be tried again one by one."""
        key, request = objects[0]["Key"].removeprefix(self.prefix), {"Objects": objects}
        try:
            reply = self.call(key, lambda: self.client.delete_objects(Bucket=self.bucket, Delete=request))  # type: ignore[arg-type]
        except StoreUnavailable:
            raise
        except StoreError:  # Some services have no such request, and others reject the checksum that boto3 puts on it.
            return objects
        if any(deleted.get("DeleteMarker") for deleted in reply.get("Deleted", [])):
            self._written.is_versioned = True
        failed = {error["Key"] for error in reply.get("Errors", [])}
        return [target for target in objects if target["Key"] in failed]

    def _delete_one(self, target: Target) -> None:
        with suppress(Missing):  # For a missing key, GCS answers 404 where S3 reports success.
            request = partial(self.client.delete_object, Bucket=self.bucket, **target)  # type: ignore[arg-type]
            if self.call(target["Key"].removeprefix(self.prefix), request).get("DeleteMarker"):
                self._written.is_versioned = True

    def unfinished(self, prefix: str) -> Sequence[UnfinishedUpload]:
        full_prefix = self.prefix + check_key(prefix, folder=True)
        # MinIO treats this request's prefix as a whole key.
        request_prefix = "" if self.service == "other" else full_prefix
        uploads = []
        for page in self._pages(
            prefix, "list_multipart_uploads", ["KeyMarker", "UploadIdMarker"], Prefix=request_prefix
        ):
            for item in page.get("Uploads", []):
                if item["Key"].startswith(full_prefix):
                    key, upload_id = item["Key"].removeprefix(self.prefix), item["UploadId"]
                    with suppress(Missing):
                        uploads.append(UnfinishedUpload(key, self._uploaded_bytes(key, upload_id), upload_id))
        return sorted(uploads)

    def _uploaded_bytes(self, key: str, upload_id: str) -> int:
        pages = self._pages(key, "list_parts", ["PartNumberMarker"], Key=self.prefix + key, UploadId=upload_id)
        return sum(part["Size"] for page in pages for part in page.get("Parts", []))

    def abort(self, uploads: Iterable[UnfinishedUpload]) -> None:
        for upload in uploads:
            with suppress(Missing):
                self._request(upload.key, "abort_multipart_upload", UploadId=upload.upload_id)

    def _bucket_and_key(self, key: str) -> dict[str, str]:
        return {"Bucket": self.bucket, "Key": self.prefix + check_key(key)}

    def _request(self, key: str, operation: str, **options: object) -> Any:
        return self.call(key, lambda: getattr(self.client, operation)(**self._bucket_and_key(key), **options))

    def _send(self, key: str, operation: str, body: Callable[[], object], **options: object) -> Any:
        """Makes a request with a body. It calls `body` for each try, since a try uses up a stream."""
        return self.call(
            key, lambda: getattr(self.client, operation)(**self._bucket_and_key(key), Body=body(), **options)
        )

    def _send_file(self, key: str, operation: str, path: Path, start: int, size: int, **options: object) -> Any:
        with disk_errors(path), path.open("rb") as file:
            body = partial(Upload.of_file, path, file, start, size)
            return self._send(key, operation, body if size > _SMALL_BYTES else lambda: body().read(), **options)

    def _pages(self, key: str, operation: str, markers: Sequence[str], **options: object) -> Iterator[Any]:
        """Yields the pages of a listing. Each page is retried separately, so a long listing survives a flaky link."""
        while True:
            page = self.call(key, partial(getattr(self.client, operation), Bucket=self.bucket, **options))
            if "IsTruncated" not in page:  # boto3 reads any page that answers 200 as an empty listing.
                raise StoreError(f"The answer for {self.url}/{key} is not a listing. Check the store's endpoint.")
            yield page
            if not page["IsTruncated"]:
                return
            next_markers = {name: page[f"Next{name}"] for name in markers if page.get(f"Next{name}")}
            if next_markers.items() <= options.items():
                raise StoreError(f"The store cut its listing of {self.url}/{key} short.")
            options |= next_markers

    def call(self, key: str, request: Callable[[], T]) -> T:
        """Makes a request, turns its failure into a StoreError, and retries it while the store is unavailable.

        Every request goes through this method. `key` is used only in error messages.
        """

        def once() -> T:
            try:
                with as_store_errors(f"{self.url}/{key}".rstrip("/")):
                    return request()
            except StoreDenied as error:
                # boto3 waits only a second for an instance role's credentials, so a new client may find them.
                if isinstance(error.__cause__, NoCredentialsError):
                    self._clients.forget()
                raise

        try:
            return once()  # Setting up a retry costs more than reading a block does.
        except StoreUnavailable:
            if self._retry_timeout_s <= 0:
                raise
        # The retry timeout runs from the first failure, so that a long upload that breaks is still tried again.
        return Retrying(
            retry=retry_if_exception_type(StoreUnavailable),
            wait=wait_random_exponential(0.1, max=min(5.0, self._retry_timeout_s / 4)),
            stop=stop_after_delay(self._retry_timeout_s),
            reraise=True,
        )(once)


def _folder_names(pages: Iterable[Any]) -> list[str]:
    return sorted({item["Prefix"].split("/")[-2] for page in pages for item in page.get("CommonPrefixes", [])})
