import random
from contextlib import suppress

import pytest

from orchestrator.runs.records.codec import DamagedRecord
from orchestrator.runs.records.layout import AttemptKeys
from orchestrator.runs.streams.chunks import StreamWriter, read_stream
from orchestrator.runs.streams.logs import read_logs
from orchestrator.storage.base import Entry, Missing, StoreUnavailable


class Memory:
    """The few calls that streams make, quick enough for days of flushes, and as unreliable as asked."""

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
        self._maybe_fail()  # It arrived, and the answer was lost.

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


def whole(store, offset=0):
    return b"".join(data for _, data in read_stream(store, "s/", offset))


@pytest.mark.parametrize("seed", range(4))
def test_a_follower_gets_each_byte_once_through_merges_and_failures(seed):
    store, chance = Memory(0.15, seed), random.Random(seed)
    writer, written, followed = StreamWriter(store, "s/"), b"", b""
    for number in range(600):
        writer.append(line := b"%d\n" % number)
        written += line
        with suppress(StoreUnavailable):
            writer.flush()
        if chance.random() < 0.2:
            followed += whole(store, len(followed))
            assert written.startswith(followed)
    store._failure_rate = 0
    writer.flush()
    assert followed + whole(store, len(followed)) == whole(store) == written


def test_traffic_stays_level_and_objects_stay_few_however_long_the_run():
    store, chance = Memory(), random.Random(0)
    writer = StreamWriter(store, "s/")
    for _ in range(3 * 8192):  # 20 hours of heartbeats.
        writer.append(chance.randbytes(100))
        writer.flush()
    first, last = sum(store.put_bytes[:8192]), sum(store.put_bytes[-8192:])
    assert last == first < 4.2 * 8192 * 100
    assert len(store.objects) < 50


def test_a_merge_between_the_listing_and_the_reading_does_no_harm():
    store = Memory()
    writer = StreamWriter(store, "s/")
    for _ in range(15):
        writer.append(b"a")
        writer.flush()
    writer.append(b"b")
    store.after_listing = writer.flush
    assert whole(store) == b"a" * 15 + b"b"


def test_a_damaged_chunk_is_named():
    store = Memory()
    store.objects["s/00000000000005-00000000000000.zst"] = b"rubbish"
    with pytest.raises(DamagedRecord, match="00005-"):
        whole(store)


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
