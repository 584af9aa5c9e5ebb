"""Tests what every store must do, on a folder and on the S3 servers."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from orchestrator.messages.errors import InputError
from orchestrator.storage import s3
from orchestrator.storage.base import Missing, StoreError, TooLarge
from orchestrator.storage.open import open_store
from orchestrator.storage.probe import probe

DATA = random.Random(0).randbytes(700_000)


def keys(store, prefix="", after=""):
    return [entry.key for entry in store.list(prefix, after)]


@pytest.mark.parametrize("size", [0, 1, 1 << 17, (1 << 17) + 1, len(DATA)])
def test_bytes_come_back_the_same(store, tmp_path, size):
    (tmp_path / "in").write_bytes(DATA[:size])
    store.put("a/bytes", DATA[:size])
    store.put("a/view", memoryview(DATA)[:size])
    store.put_file("a/file", tmp_path / "in")
    store.get_file("a/file", tmp_path / "new" / "out")
    assert store.get("a/bytes") == store.get("a/view") == (tmp_path / "new" / "out").read_bytes() == DATA[:size]
    assert [entry.size for entry in store.list("a/")] == [size] * 3
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["out"]


def test_a_view_of_wide_elements_is_stored_whole(store):
    numbers = np.arange(100_000, dtype=np.float32)
    store.put("numbers", numbers.data)
    assert store.get("numbers") == numbers.tobytes()


def test_a_file_of_several_parts_is_stored_whole(store, tmp_path, monkeypatch):
    monkeypatch.setattr(s3, "PART_BYTES", 5 << 20)
    (tmp_path / "big").write_bytes(DATA * 16)
    store.put_file("big", tmp_path / "big")
    assert store.get("big") == DATA * 16
    assert store.unfinished("") == []


@pytest.mark.parametrize(("start", "stop"), [(0, 1), (5, 300_000), (699_990, 700_100), (700_000, 700_009), (9, 9)])
def test_a_range_returns_its_bytes_up_to_the_end_of_the_object(store, start, stop):
    store.put("data", DATA)
    with store.open_range("data", start, stop) as stream:
        assert stream.read(stop - start) == DATA[start:stop]


def test_an_absent_key_raises_missing_and_lists_as_empty(store, tmp_path):
    store.put("folder/key", b"1")
    for key in ("nothing", "folder", "folder/key/below"):
        with pytest.raises(Missing):
            store.get(key)
    with pytest.raises(Missing):
        store.get_file("nothing", tmp_path / "out")
    assert not (tmp_path / "out").exists()
    assert store.list("nothing/") == store.folders("nothing/") == store.list("folder/key/") == []
    store.delete(["nothing", "folder"])
    assert keys(store) == ["folder/key"]


def test_a_reader_can_limit_the_size(store):
    store.put("data", DATA)
    assert store.get("data", len(DATA)) == DATA
    with pytest.raises(TooLarge):
        store.get("data", len(DATA) - 1)


def test_an_overwrite_changes_the_version(store):
    store.put("key", b"one")
    (before,) = store.list("")
    store.put("key", b"two")
    (after,) = store.list("")
    assert before.version != after.version
    assert store.get("key") == b"two"


def test_listings_page_and_keep_their_order(store, monkeypatch):
    monkeypatch.setattr(s3, "_PAGE", 3)
    inside = sorted(f"r/{name}" for name in ["a/1", "a/2", "a-b/1", "a.b", "a0/x/y", "B/1", "b/1", "c/1", "d", "é"])
    for key in [*inside, "r-2/a", "q"]:
        store.put(key, b"")
    assert keys(store, "r/") == inside
    for position, key in enumerate(inside):
        assert keys(store, "r/", after=key) == inside[position + 1 :]
    assert keys(store, "r/", after="r/a/15") == inside[inside.index("r/a/2") :]
    assert store.folders("r/") == ["B", "a", "a-b", "a0", "b", "c"]
    assert store.folders("") == ["r", "r-2"]
    store.delete(inside)
    assert keys(store) == ["q", "r-2/a"]
    assert store.folders("") == ["r-2"]


def test_keys_with_odd_characters_are_stored_listed_and_deleted(store):
    names = ["a b", "a+b", "100%", "%41", "q?x=1&y#z", "<&>'\"", "é日本🙂", ".hidden", "end.", "~*", "a\nb", "x" * 250]
    for name in names:
        store.put(f"{name}/{name}", name.encode())
    assert keys(store) == sorted(f"{name}/{name}" for name in names)
    assert store.folders("") == sorted(names)
    assert [store.get(f"{name}/{name}").decode() for name in names] == names
    store.delete(keys(store))
    assert keys(store) == []


@pytest.mark.parametrize(
    "key", ["", "/a", "a/", "../a", "a/../b", "a//b", "./a", "a\\b", "a\0", "\udcff", "a/" * 600 + "a"]
)
def test_keys_that_could_lead_elsewhere_are_refused(store, key):
    for operation in (lambda: store.put(key, b""), lambda: store.get(key), lambda: store.delete([key])):
        with pytest.raises(StoreError, match="cannot be a key"):
            operation()


def test_a_reader_never_sees_half_a_write(store):
    versions = [bytes([number]) * 300_000 for number in range(3)]
    store.put("key", versions[0])
    with ThreadPoolExecutor(3) as pool:
        writes = [pool.submit(store.put, "key", data) for data in versions * 8]
        for _ in range(15):
            assert store.get("key") in versions
            assert keys(store) == ["key"]
    for write in writes:
        write.result()


def test_a_delete_that_empties_a_folder_does_not_break_a_concurrent_write(store):
    start = threading.Barrier(3)

    def churn(name):
        start.wait()
        for _ in range(15 if store.url.startswith("s3:") else 150):
            store.put(f"a/b/c/{name}", b"1")
            assert f"a/b/c/{name}" in keys(store, "a/")
            store.delete([f"a/b/c/{name}"])

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(churn, "xyz"))
    assert keys(store) == []


def test_a_killed_write_is_invisible_until_it_is_aborted(store, tmp_path):
    for key in ("run/a/key", "other/key"):
        if store.url.startswith("s3:"):
            target = {"Bucket": store.bucket, "Key": store.prefix + key}
            upload = store.client.create_multipart_upload(**target)["UploadId"]
            store.client.upload_part(**target, UploadId=upload, PartNumber=1, Body=b"12345")
        else:
            (tmp_path / "store" / key).parent.mkdir(parents=True)
            (tmp_path / "store" / key).with_name(".0a.orch-partial").write_bytes(b"12345")
    assert store.list("") == store.folders("") == []
    (upload,) = store.unfinished("run/")
    assert (upload.key[:6], upload.size) == ("run/a/", 5)
    store.abort([upload, upload])
    assert [upload.key[:6] for upload in store.unfinished("")] == ["other/"]


def test_the_probe_passes_and_leaves_nothing(store):
    probe(store)
    assert keys(store) == []


@pytest.mark.parametrize("url", ["", " ", "gs://bucket", "s3://", "s3:/bucket", "s3://a b", "s3://b/../c", "https://x"])
def test_a_url_that_names_no_store_is_bad_input(url):
    with pytest.raises(InputError, match="is not a store"):
        open_store(url)


def test_a_bucket_has_one_name_however_it_is_typed():
    assert {open_store(url).url for url in ("s3://b/x/y", " S3://b/x/y/ ", "s3://b//x//y")} == {"s3://b/x/y"}


@pytest.mark.parametrize("fast_s", [0, 840, -840])
def test_a_store_tells_its_own_time_even_after_this_computers_clock_is_set(store, monkeypatch, fast_s):
    store.put("a", b"")
    real_time = time.time
    for wrong_s in (fast_s, -fast_s):
        monkeypatch.setattr(time, "time", lambda wrong_s=wrong_s: real_time() + wrong_s)
        before, store_time, after = real_time(), store.now(), real_time()
        assert before - 2 <= store_time <= after + 2 + (after - before)
