"""Tests that on a bucket with versioning, what is deleted or overwritten is really gone."""

import re
from dataclasses import replace

import pytest

from orchestrator.storage import s3
from orchestrator.storage.base import StoreDenied
from orchestrator.storage.open import open_store
from orchestrator.storage.probe import probe
from tests.storage.buckets import key_with, key_without, set_env, set_versioning, version_keys, versioned_store
from tests.storage.proxy import proxied, refusal

only_minio = pytest.mark.parametrize("s3_server", ["minio"], indirect=True)


@pytest.fixture
def versioned(s3_url):
    return versioned_store()


@pytest.mark.parametrize("status", ["Enabled", "Suspended"])
@pytest.mark.parametrize("count", [1, 12])
def test_a_deletion_leaves_no_version_and_no_marker(versioned, status, count):
    keys = [f"run/step/{number}.bin" for number in range(count)]
    for key in (*keys, keys[0], "run/step/0.bin.other"):
        versioned.client.put_object(Bucket=versioned.bucket, Key=versioned.prefix + key, Body=b"weights")
    set_versioning(versioned, status)
    open_store(versioned.url).delete(keys)  # A new process has seen no write, and knows nothing of the bucket.
    assert version_keys(versioned) == ["run/step/0.bin.other"]


def test_overwrites_leave_one_version_whichever_process_makes_them(versioned, tmp_path, monkeypatch):
    monkeypatch.setattr(s3, "PART_BYTES", 5 << 20)
    (tmp_path / "large").write_bytes(bytes((5 << 20) + 1))
    for store in (versioned, open_store(versioned.url)):
        for count in range(3):
            store.put("run/heartbeat.json", b"%d" % count)
        store.put_file("run/large", tmp_path / "large")
    assert version_keys(versioned) == ["run/heartbeat.json", "run/large"]
    assert versioned.get("run/heartbeat.json") == b"2"


@only_minio
def test_a_key_for_one_run_frees_its_versions(versioned, monkeypatch):
    bucket = f"arn:aws:s3:::{versioned.bucket}"
    objects = ["s3:GetObject", "s3:PutObject", "s3:DeleteObject", "s3:DeleteObjectVersion"]
    listings = {"Action": ["s3:ListBucket", "s3:ListBucketVersions"], "Resource": [bucket]}
    own_objects = {"Effect": "Allow", "Action": objects, "Resource": [f"{bucket}/runs/run/*"]}
    set_env(
        key_with(
            own_objects, {"Effect": "Allow", **listings, "Condition": {"StringLike": {"s3:prefix": ["runs/run/*"]}}}
        ),
        monkeypatch,
    )
    worker = open_store(versioned.url)
    keys = [f"run/checkpoints/step-{step}/{number}.bin" for step in (1, 2) for number in range(5)]
    for key in (*keys, "run/heartbeat.json", "run/heartbeat.json"):
        worker.put(key, b"1")
    worker.delete(keys)
    assert version_keys(versioned) == ["run/heartbeat.json"]


@only_minio
def test_a_locked_version_stays_hidden_and_the_probe_refuses_its_bucket(s3_url):
    store = versioned_store(ObjectLockEnabledForBucket=True)
    lock = {"ObjectLockEnabled": "Enabled", "Rule": {"DefaultRetention": {"Mode": "COMPLIANCE", "Days": 1}}}
    store.client.put_object_lock_configuration(Bucket=store.bucket, ObjectLockConfiguration=lock)
    store.put("run/manifest.json", b"1")
    store.delete(["run/manifest.json"])
    assert store.list("") == []
    with pytest.raises(StoreDenied, match=r"stay on the bill.*object lock"):
        probe(store)


@only_minio
def test_the_probe_refuses_a_key_that_cannot_delete_versions_only_where_there_are_any(s3_url, versioned, monkeypatch):
    assert probe(versioned) == [] and version_keys(versioned) == []
    set_env(key_without("s3:DeleteObjectVersion"), monkeypatch)
    with pytest.raises(StoreDenied, match="s3:DeleteObjectVersion"):
        probe(open_store(versioned.url))
    assert probe(open_store(s3_url)) == []


@only_minio
@pytest.mark.parametrize("right", ["ListBucketMultipartUploads", "ListMultipartUploadParts", "AbortMultipartUpload"])
def test_the_probe_names_a_right_that_clean_up_lacks(s3_url, monkeypatch, right):
    set_env(key_without(f"s3:{right}"), monkeypatch)
    (warning,) = probe(open_store(s3_url))
    assert f"s3:{right}" in warning


@only_minio
def test_the_probe_needs_uploads_in_parts(s3_url, monkeypatch):
    with proxied(monkeypatch) as proxy:
        proxy.fail(9, lambda request: refusal(403, "AccessDenied"), when=lambda request: "partNumber" in request.path)
        with pytest.raises(StoreDenied):
            probe(store := open_store(s3_url))
        assert not store.list("") and not store.unfinished("")


# Only moto accepts a request whose address the proxy has changed.
@pytest.mark.parametrize("s3_server", ["moto"], indirect=True)
def test_gcs_is_asked_for_generations(versioned, monkeypatch):
    """The proxy speaks as the XML API of GCS is documented to."""

    def as_gcs(request):
        if re.search("versionId|key-marker|version-id-marker", request.path):
            return refusal(400, "InvalidArgument")
        reply = proxy.forward(replace(request, path=request.path.replace("generation=", "versionId=")))
        body, version = reply.body.replace(b"VersionId>", b"Generation>"), reply.headers.get("x-amz-version-id", "")
        return replace(reply, body=body, headers={"content-length": len(body), "x-goog-generation": version})

    with proxied(monkeypatch) as proxy:
        proxy.rule = as_gcs
        monkeypatch.setattr(s3, "service_at", lambda endpoint: "gcs")
        store = open_store(versioned.url)
        for key in ("run/a.json", "run/a.json", "run/b.bin", "run/b.bin"):
            store.put(key, b"1")
        store.delete(["run/b.bin"])
    assert version_keys(versioned) == ["run/a.json"]
