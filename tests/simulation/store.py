"""A bucket in memory, as computers with wrong clocks see it, and the damage that it can suffer."""

import bisect
import io

from orchestrator.runs.clock import Clock
from orchestrator.storage.base import Entry, Missing, Store, StoreUnavailable
from orchestrator.storage.clock_skew import ClockSkew

JUNK_FILES = (".DS_Store", "._run.json", "Thumbs.db", "@eaDir/index", "00000001-000001 copy.json")


class Bucket:
    """Objects in memory, stamped with the simulation's true time."""

    def __init__(self, world):
        self.world, self.objects, self.keys = world, {}, []

    def put(self, key, data):
        if key not in self.objects:
            bisect.insort(self.keys, key)
        self.objects[key] = data, Entry(key, len(data), float(int(self.world.now())), str(self.world.now()))

    def delete(self, key):
        if self.objects.pop(key, None):
            self.keys.remove(key)

    def under(self, prefix, after=""):
        first = max(bisect.bisect_left(self.keys, prefix), bisect.bisect_right(self.keys, after))
        return self.keys[first : bisect.bisect_left(self.keys, prefix + "\uffff")]

    def damage(self, key):
        random, data = self.world.random, self.objects[key][0]
        match random.choice(["missing", "empty", "cut short", "junk"]):
            case "missing":
                self.delete(key)
            case "junk":
                self.put(f"{key.rpartition('/')[0]}/{random.choice(JUNK_FILES)}", b"\0\0\0\1Bud1")
            case how:
                self.put(key, b"" if how == "empty" else data[: len(data) // 2])


class MemoryStore(Store):
    """One computer's view of a bucket, with a clock that is `fast_s` seconds fast.

    `before_request` is called ahead of each request, and may raise or let time pass.
    """

    url = "s3://simulated/runs"

    def __init__(self, bucket, before_request=lambda: None, reply_is_lost=lambda: False, fast_s=0.0):
        self._bucket, self._before_request, self._reply_is_lost, self.fast_s = (
            bucket,
            before_request,
            reply_is_lost,
            fast_s,
        )
        self._skew, self._skew_measured, self.puts = ClockSkew(self.own_time), False, 0

    def own_time(self):
        return self._bucket.world.now() + self.fast_s

    def now(self):
        if not self._skew_measured:
            self._skew_measured = True
            self._skew.observe(int(self._bucket.world.now()), self.own_time(), 1.0)
        return self._bucket.world.now() + self.fast_s + self._skew.ahead_s

    def put(self, key, data):
        self._before_request()
        self._bucket.put(key, bytes(data))
        self.puts += 1
        if self._reply_is_lost():
            raise StoreUnavailable("The reply was lost.")

    def put_file(self, key, path):
        self.put(key, path.read_bytes())

    def open(self, key):
        return io.BytesIO(self.get(key))

    def get(self, key, max_bytes=None):
        self._before_request()
        if key not in self._bucket.objects:
            raise Missing(key)
        return self._bucket.objects[key][0]

    def list(self, prefix, after=""):
        self._before_request()
        return [self._bucket.objects[key][1] for key in self._bucket.under(prefix, after)]

    def folders(self, prefix):
        self._before_request()
        rests = (key[len(prefix) :].partition("/") for key in self._bucket.under(prefix))
        return sorted({name for name, slash, _ in rests if slash})

    def delete(self, keys):
        self._before_request()
        for key in list(keys):
            self._bucket.delete(key)


class WorldClock(Clock):
    """Tells the time through the store, as the real clock does, but sleeps and draws tokens in the simulation."""

    def __init__(self, store, world):
        super().__init__(store)
        self.sleep, self.token = world.sleep, world.token
