"""Append-only streams that are stored as chunks, under merges and failures of the store."""

import random
from contextlib import suppress

import pytest

from orchestrator.runs.records.codec import DamagedRecord
from orchestrator.runs.records.layout import AttemptKeys
from orchestrator.runs.streams.chunks import StreamWriter, read_stream
from orchestrator.runs.streams.logs import read_logs
from orchestrator.storage.base import Entry, Missing, StoreUnavailable


class FlakyStore:
    """An in-memory store with only the calls that streams make, each of which fails at the given rate."""

    url = "memory"

    def __init__(self, failure_rate=0.0, seed=0):
        self.objects, self.put_bytes, self.after_listing = {}, [], lambda: None
        self._random, self._failure_rate = random.Random(seed), failure_rate

    def _maybe_fail(self):
        if self._random.random() < self._failure_rate:
            raise StoreUnavailable("down")

    def put(self, key, data):
        self._maybe_fail()
        self.objects[key] = data
        self.put_bytes.append(len(data))
        self._maybe_fail()  # The write has arrived, but its answer may be lost.

    def delete(self, keys):
        for key in keys:
            self._maybe_fail()
            self.objects.pop(key, None)

    def list(self, prefix, after=""):
        entries = [Entry(key, len(data), 0, "") for key, data in sorted(self.objects.items()) if key > after]
        self.after_listing()
        return entries

    def get(self, key, max_bytes):
        if key not in self.objects:
            raise Missing(key)
        return self.objects[key]


def read_from(store, offset=0):
    return b"".join(data for _, data in read_stream(store, "s/", offset))


@pytest.mark.parametrize("seed", range(4))
def test_a_follower_gets_each_byte_once_through_merges_and_failures(seed):
    store, rng = FlakyStore(0.15, seed), random.Random(seed)
    writer, written, followed = StreamWriter(store, "s/"), b"", b""
    for number in range(600):
        writer.append(line := b"%d\n" % number)
        written += line
        with suppress(StoreUnavailable):
            writer.flush()
        if rng.random() < 0.2:
            followed += read_from(store, len(followed))
            assert written.startswith(followed)
    store._failure_rate = 0
    writer.flush()
    assert followed + read_from(store, len(followed)) == read_from(store) == written


def test_traffic_stays_level_and_objects_stay_few_however_long_the_run():
    store, rng = FlakyStore(), random.Random(0)
    writer = StreamWriter(store, "s/")
    for _ in range(3 * 8192):  # This is as many flushes as 20 hours of heartbeats make.
        writer.append(rng.randbytes(100))
        writer.flush()
    first, last = sum(store.put_bytes[:8192]), sum(store.put_bytes[-8192:])
    assert last == first < 4.2 * 8192 * 100
    assert len(store.objects) < 50


def test_a_merge_between_the_listing_and_the_reading_does_no_harm():
    store = FlakyStore()
    writer = StreamWriter(store, "s/")
    for _ in range(15):
        writer.append(b"a")
        writer.flush()
    writer.append(b"b")
    store.after_listing = writer.flush
    assert read_from(store) == b"a" * 15 + b"b"


def test_a_damaged_chunk_is_named():
    store = FlakyStore()
    store.objects["s/00000000000005-00000000000000.zst"] = b"rubbish"
    with pytest.raises(DamagedRecord, match="00005-"):
        read_from(store)


def test_logs_are_followed_across_attempts(store):
    first, second = (StreamWriter(store, AttemptKeys("run", name).logs) for name in ("000001-aa", "000002-bb"))
    seen, key = [], ""
    for number in range(20):
        writer = first if number < 18 else second
        writer.append(f"line {number} é\n".encode())
        writer.flush()
        for key, attempt, text in read_logs(store, "run", key):  # noqa: B007, B020
            seen.append((attempt[:6], text))
    assert seen == [("000001" if number < 18 else "000002", f"line {number} é\n") for number in range(20)]
    assert "".join(text for _, _, text in read_logs(store, "run")) == "".join(text for _, text in seen)
