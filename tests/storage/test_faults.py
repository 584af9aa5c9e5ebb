"""Tests stores that fail, and the quirks of the services that speak S3."""

import errno
import os
import random
import uuid
from dataclasses import replace

import pytest

from orchestrator.storage import s3
from orchestrator.storage.base import StoreDenied, StoreError, StoreFull, StoreUnavailable
from orchestrator.storage.open import open_store
from orchestrator.storage.probe import probe
from tests.storage.proxy import proxied, refusal

DATA = random.Random(0).randbytes(600_000)


@pytest.fixture
def proxy(s3_url, monkeypatch):
    with proxied(monkeypatch) as proxy:
        yield proxy


@pytest.fixture
def bucket(proxy, s3_url):
    return open_store(s3_url, retry_timeout_s=120)


@pytest.mark.parametrize(
    "reply",
    [refusal(503, "SlowDown"), refusal(500, "InternalError"), refusal(429, ""), refusal(400, "RequestTimeout"), None],
)
def test_transient_failures_are_retried(proxy, bucket, reply):
    for operation, result in [
        (lambda: bucket.put("a/key", DATA), None),
        (lambda: bucket.get("a/key"), DATA),
        (lambda: bucket.folders(""), ["a"]),
        (lambda: bucket.delete(["a/key"]), None),
    ]:
        failed_requests = proxy.fail(2, lambda request: reply)
        assert operation() == result
        assert len(failed_requests) == 2
    assert bucket.list("") == []


def test_a_store_that_stays_down_raises_and_never_looks_empty(proxy, bucket):
    proxy.rule = lambda request: refusal(503, "SlowDown")
    for operation in (lambda store: store.list(""), lambda store: store.folders(""), lambda store: store.get("key")):
        with pytest.raises(StoreUnavailable, match="503"):
            operation(bucket.with_retry_timeout(0.1))


def test_a_listing_that_fails_on_a_later_page_raises(proxy, bucket, monkeypatch):
    monkeypatch.setattr(s3, "_PAGE", 1)
    bucket.put("a", b"")
    bucket.put("b", b"")
    proxy.fail(1000, lambda request: None, when=lambda request: "continuation-token" in request.path)
    with pytest.raises(StoreUnavailable):
        bucket.with_retry_timeout(0.1).list("")


@pytest.mark.parametrize("page", [b"<html><body>Please sign in</body></html>", b"Hello", b""])
def test_a_web_page_is_not_an_empty_listing(proxy, bucket, page):
    proxy.rule = lambda request: replace(refusal(200, ""), body=page, headers={"content-length": len(page)})
    with pytest.raises(StoreError):
        bucket.with_retry_timeout(0).list("")


def test_a_download_goes_on_from_where_it_broke(proxy, bucket, tmp_path):
    bucket.put("key", DATA)
    failed_requests = proxy.fail(3, lambda request: replace(proxy.forward(request), cut_after=150_000))
    with bucket.open_range("key", 7, 590_000) as stream:
        assert b"".join(iter(lambda: stream.read(100_000), b"")) == DATA[7:590_000]
    starts = [int(request.headers["range"].removeprefix("bytes=").partition("-")[0]) for request in failed_requests]
    assert starts[0] < starts[1] < starts[2]
    proxy.fail(2, lambda request: replace(proxy.forward(request), cut_after=150_000))
    bucket.get_file("key", tmp_path / "file")
    assert (tmp_path / "file").read_bytes() == DATA


def test_two_versions_are_never_spliced(proxy, bucket):
    bucket.put("key", DATA)

    def break_and_overwrite(request):
        reply = replace(proxy.forward(request), cut_after=400_000)
        bucket.put("key", DATA[::-1])
        return reply

    proxy.fail(1, break_and_overwrite)
    assert bucket.get("key", 10**6) == DATA[::-1]


def test_a_multipart_upload_survives_lost_answers(proxy, bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(s3, "PART_BYTES", 5 << 20)
    (tmp_path / "big").write_bytes(DATA * 19)
    answered, sizes = set(), {}

    def lose_each_first_answer(request):
        reply = proxy.forward(request)
        if "partNumber" in request.path:
            sizes[request.path.partition("partNumber=")[2][0]] = len(request.body)
        if "uploadId" in request.path and request.path not in answered:
            answered.add(request.path)
            return None
        return reply

    proxy.rule = lose_each_first_answer
    bucket.put_file("big", tmp_path / "big")
    assert bucket.get("big") == DATA * 19
    assert sizes["1"] == sizes["2"] > sizes["3"]  # R2 demands that all parts but the last have the same size.


def test_a_failed_multipart_upload_is_aborted(proxy, bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(s3, "PART_BYTES", 5 << 20)
    (tmp_path / "big").write_bytes(DATA * 10)
    proxy.fail(9, lambda request: refusal(403, "AccessDenied"), when=lambda request: "partNumber=2" in request.path)
    with pytest.raises(StoreDenied):
        bucket.put_file("big", tmp_path / "big")
    assert bucket.unfinished("") == bucket.list("") == []


@pytest.mark.parametrize(
    ("reply", "kind", "words"),
    [
        (refusal(400, "ExpiredToken"), StoreDenied, "have expired"),
        (refusal(403, "RequestTimeTooSkewed"), StoreDenied, "clock is wrong"),
        (refusal(507, "XMinioStorageFull"), StoreFull, "store is full"),
        (refusal(400, "XMinioAdminBucketQuotaExceeded"), StoreFull, "store is full"),
        (refusal(403, "AccessDenied", "Cannot upload files, storage cap exceeded."), StoreFull, "store is full"),
        (refusal(501, "NotImplemented"), StoreError, "refused"),
    ],
)
def test_permanent_failures_are_named_without_a_retry(proxy, bucket, reply, kind, words):
    failed_requests = proxy.fail(5, lambda request: reply)
    with pytest.raises(kind, match=words):
        bucket.put("key", DATA)
    assert len(failed_requests) == 1


@pytest.mark.parametrize(("service", "tries"), [("s3", 1), ("r2", 1), ("other", 3)])
def test_a_denied_write_is_tried_again_only_where_the_server_may_be_minio(proxy, bucket, monkeypatch, service, tries):
    monkeypatch.setattr(s3.S3Store, "service", service)
    failed_requests = proxy.fail(9, lambda request: refusal(403, "AccessDenied"))
    with pytest.raises(StoreDenied, match="must be allowed"):
        bucket.put("key", DATA)
    assert len(failed_requests) == tries


def test_a_write_survives_a_false_denial(proxy, bucket, tmp_path):
    """MinIO denies a write if a concurrent delete removes the folder that it has just made for the object."""
    (tmp_path / "file").write_bytes(DATA)
    for key, write, source in [("bytes", bucket.put, DATA), ("file", bucket.put_file, tmp_path / "file")]:
        failed_requests = proxy.fail(2, lambda request: refusal(403, "AccessDenied"))
        write(key, source)
        assert len(failed_requests) == 2
        assert bucket.get(key) == DATA


def test_a_multipart_upload_starts_again_after_a_false_denial(proxy, bucket, tmp_path, monkeypatch):
    """When MinIO denies the completion of an upload in that way, it has also lost the parts."""
    monkeypatch.setattr(s3, "PART_BYTES", 5 << 20)
    (tmp_path / "big").write_bytes(DATA * 10)

    def lose_the_parts(request):
        bucket.abort(bucket.unfinished(""))
        return refusal(403, "AccessDenied")

    failed_requests = proxy.fail(1, lose_the_parts, when=lambda request: b"<CompleteMultipartUpload" in request.body)
    bucket.put_file("big", tmp_path / "big")
    assert len(failed_requests) == 1
    assert bucket.get("big") == DATA * 10
    assert bucket.unfinished("") == []


def test_a_missing_bucket_is_a_denial_that_says_so(s3_url):
    with pytest.raises(StoreDenied, match="no such bucket"):
        open_store("s3://no-such-bucket").get("key")


def test_missing_credentials_are_a_denial_that_says_so(s3_url, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(StoreDenied, match="No credentials"):
        open_store(s3_url).list("")


def test_uploads_carry_no_checksum_trailer(proxy, bucket):
    """R2, GCS and B2 have rejected such trailers, or stored them as part of the object."""
    bucket.put("small", b"1")
    bucket.put("large", DATA)
    assert len(proxy.seen) == 2
    for request in proxy.seen:
        assert not [name for name in request.headers if "checksum" in name]
        assert not {"x-amz-trailer", "content-encoding", "transfer-encoding"} & request.headers.keys()


def test_deleting_works_without_the_batch_request_that_gcs_lacks(proxy, bucket):
    names = [f"key{number}" for number in range(12)]
    for name in names[2:]:
        bucket.put(name, b"")

    def as_gcs(request):
        if request.method == "POST":
            return refusal(501, "NotImplemented")
        return refusal(404, "NoSuchKey") if request.path.endswith(("key0", "key1")) else proxy.forward(request)

    proxy.rule = as_gcs
    bucket.delete(names)
    assert bucket.list("") == []


def test_on_b2_a_delete_removes_every_version(s3_url, monkeypatch):
    monkeypatch.setattr(s3.S3Store, "service", "b2")
    store = open_store(f"s3://versioned-{uuid.uuid4().hex}")
    store.client.create_bucket(Bucket=store.bucket)
    store.client.put_bucket_versioning(Bucket=store.bucket, VersioningConfiguration={"Status": "Enabled"})
    for key in ("key", "key", "key2"):
        store.put(key, b"1")
    store.delete(["key"])
    left = store.client.list_object_versions(Bucket=store.bucket)
    assert [item["Key"] for item in left["Versions"] + left.get("DeleteMarkers", [])] == ["key2"]


def test_the_probe_compares_bytes(proxy, bucket):
    proxy.fail(1, lambda request: proxy.forward(replace(request, body=request.body[::-1])))
    with pytest.raises(StoreError, match="other bytes"):
        probe(bucket)
    assert bucket.list("") == []


def test_the_probe_needs_the_right_to_delete(proxy, bucket):
    proxy.fail(9, lambda request: refusal(403, "AccessDenied"), when=lambda request: request.method == "DELETE")
    with pytest.raises(StoreDenied, match="delete"):
        probe(bucket)


def test_a_store_that_ignores_ranges_is_not_believed(proxy, bucket):
    bucket.put("key", DATA)
    whole = bucket.get("key")
    proxy.rule = lambda request: replace(refusal(200, ""), body=whole, headers={"content-length": len(whole)})
    with pytest.raises(StoreError, match="range"), bucket.open_range("key", 5, 9) as stream:
        stream.read(4)


@pytest.mark.parametrize(
    ("code", "kind", "words"),
    [
        (errno.ENOSPC, StoreFull, "disk is full"),
        (errno.EACCES, StoreDenied, "denied"),
        (errno.EIO, StoreUnavailable, ""),
    ],
)
def test_a_failing_disk_is_named_and_loses_nothing(tmp_path, monkeypatch, code, kind, words):
    store = open_store(str(tmp_path))
    store.put("key", b"old")

    def fail(descriptor):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(kind, match=words or None):
        store.put("key", b"new")
    assert store.get("key") == b"old"
    assert os.listdir(tmp_path) == ["key"]


def test_a_store_whose_path_is_a_file_is_denied(tmp_path):
    (tmp_path / "file").touch()
    for operation in (lambda store: store.list("run/"), lambda store: store.put("run/key", b"")):
        with pytest.raises(StoreDenied, match="Not a directory"):
            operation(open_store(str(tmp_path / "file")))


def test_on_b2_a_heartbeats_many_versions_go_in_a_few_requests(s3_url, monkeypatch):
    monkeypatch.setattr(s3.S3Store, "service", "b2")
    store, requests = open_store(f"s3://versioned-{uuid.uuid4().hex}"), []
    store.client.create_bucket(Bucket=store.bucket)
    store.client.put_bucket_versioning(Bucket=store.bucket, VersioningConfiguration={"Status": "Enabled"})
    for _ in range(40):
        store.client.put_object(Bucket=store.bucket, Key="key", Body=b"1")
    store.client.meta.events.register("before-call.s3", lambda model, **_: requests.append(model.name))
    store.delete(["key"])
    assert requests == ["DeleteObject", "ListObjectVersions", "DeleteObjects", "DeleteObject"]
    assert "Versions" not in store.client.list_object_versions(Bucket=store.bucket)
