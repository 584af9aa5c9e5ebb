"""Tests a crash at every store operation of a restore, a save and retention, while a superseded worker still writes.

Two real engines share a store and take turns in a seeded order, one operation at a time. The scenario is replayed once
for each operation, and the worker that was about to make that operation dies instead. A third attempt must then find
the last commit intact.
"""

import itertools
import random
import threading
import uuid
from contextlib import contextmanager

import pytest
from botocore.exceptions import ClientError

from orchestrator.checkpoints.catalog import inspect_checkpoints, list_checkpoints
from orchestrator.checkpoints.cleanup import find_uncommitted_data, remove_uncommitted_data
from orchestrator.checkpoints.integrity import verify
from orchestrator.checkpoints.manifest import MANIFEST, CheckpointLocation
from orchestrator.storage.base import Store
from orchestrator.storage.folder import FolderStore
from orchestrator.storage.open import open_store
from tests.checkpoints.saves import FIRST, SECOND, THIRD
from tests.storage.proxy import proxied, refusal
from tests.trainers.checkpoint.states import RUN, MemoryStore, bits, state_of
from trainers.checkpoint import reader, writer
from trainers.checkpoint.engine import Checkpointer

CONDITIONS = {"if-match", "if-none-match", "if-modified-since", "if-unmodified-since"}
MILESTONE_EVERY = 3


class Killed(BaseException):
    pass


@pytest.fixture(autouse=True)
def one_operation_at_a_time(monkeypatch):
    monkeypatch.setattr(reader, "_THREADS", 1)
    monkeypatch.setattr(writer, "THREADS", 1)


def state_at(attempt, step):
    """Returns a state that differs between attempts, so that a checkpoint mixed from two attempts would show."""
    return state_of(int(attempt[:6]) * 1000 + step, size=300)


class Interleaver:
    """Lets one worker run at a time, and kills the worker that reaches operation number `crash_at`."""

    def __init__(self, bursts, crash_at=None):
        """`bursts` says how many operations each turn has. The superseded worker begins."""
        self.bursts, self.crash_at = iter(bursts), crash_at
        self.left = next(self.bursts)
        self.running, self.turn, self.dead, self.operations = [FIRST, SECOND], FIRST, None, 0
        self.changed = threading.Condition()

    def wait_for(self, worker):
        with self.changed:
            assert self.changed.wait_for(lambda: self.turn == worker, timeout=600)

    def hand_to(self, worker):
        with self.changed:
            self.turn = worker
            self.changed.notify_all()

    def before_operation(self, worker):
        if worker != self.dead and self.left <= 0:
            self.left = next(self.bursts)
            self.hand_to(next((other for other in self.running if other != worker), worker))
            self.wait_for(worker)
        self.left -= 1
        if worker == self.dead or (self.operations == self.crash_at and self.dead is None):
            self.dead = worker
            raise Killed
        self.operations += 1

    def leave(self, worker):
        self.running.remove(worker)
        self.hand_to(self.running[0] if self.running else None)


class InterceptedStore(Store):
    """Calls `before` ahead of every store operation, and appends the location of every commit to `commits`."""

    def __init__(self, store, before, commits):
        self.url, self._store, self._before, self._commits = store.url, store, before, commits

    def put(self, key, data):
        self._before()
        self._store.put(key, data)
        if key.endswith(MANIFEST):
            self._commits.append(CheckpointLocation.of(key))

    def put_file(self, key, path):
        self.put(key, path.read_bytes())

    def open(self, key):
        self._before()
        return self._store.open(key)

    def open_range(self, key, start, stop):
        self._before()
        return self._store.open_range(key, start, stop)

    def list(self, prefix, after=""):
        self._before()
        return self._store.list(prefix, after)

    def folders(self, prefix):
        self._before()
        return self._store.folders(prefix)

    def delete(self, keys):
        # Manifests go last, which is the worst order that a store may choose.
        for key in sorted(keys, key=lambda key: key.endswith(MANIFEST)):
            self._before()
            self._store.delete([key])


def engine_of(store, attempt, keep):
    def no_warning(text):
        raise AssertionError(text)

    return Checkpointer(store, RUN, attempt, keep=keep, keep_every_steps=MILESTONE_EVERY, on_warning=no_warning)


def restore_exactly(engine, at_least):
    """Restores a checkpoint no older than the location `at_least`, checks its bits, and returns its step."""
    state = state_at(THIRD, 0)
    manifest = engine.restore(state).manifest
    assert bits(state) == bits(state_at(manifest.attempt, manifest.step))
    assert CheckpointLocation.of(manifest.key(MANIFEST)) >= at_least
    return manifest.step


def seeded_bursts(seed):
    """Yields how many store operations each turn of a worker has."""
    rng = random.Random(seed)
    return (rng.choice([1, 1, 2, 3, 5, 8, 21]) for _ in itertools.count())


def run_two_attempts(store, turns, keep, saves):
    """Runs a superseded attempt and its successor interleaved, and returns the locations that they committed."""
    commits, failures = [], []
    engine_of(InterceptedStore(store, lambda: None, commits), FIRST, keep).save_durably(1, state_at(FIRST, 1), 0)

    def work(attempt):
        turns.wait_for(attempt)
        try:
            engine = engine_of(InterceptedStore(store, lambda: turns.before_operation(attempt), commits), attempt, keep)
            start = 1 if attempt == FIRST else restore_exactly(engine, at_least=max(commits))
            for step in range(start + 1, start + 1 + saves):
                engine.save_durably(step, state_at(attempt, step), 0)
        except Killed:
            pass
        except Exception as error:
            failures.append(error)
        finally:
            turns.leave(attempt)

    workers = [threading.Thread(target=work, args=(attempt,), daemon=True) for attempt in (FIRST, SECOND)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    if failures:
        raise AssertionError(f"With a crash at operation {turns.crash_at}") from failures[0]
    return commits


def crash_at_every_operation(new_store, seed, keep, saves, thorough):
    """Replays the two attempts with a crash at each operation in turn, and checks what a third attempt finds.

    With `thorough`, the third attempt also saves, and garbage collection is checked.
    """
    for crash_at in itertools.count():
        store, turns = new_store(), Interleaver(seeded_bursts(seed), crash_at)
        commits = run_two_attempts(store, turns, keep, saves)
        if turns.dead is None:
            assert crash_at > 15 * saves
            return
        third = engine_of(store, THIRD, keep)
        step = restore_exactly(third, at_least=max(commits))
        checkpoints = inspect_checkpoints(store, RUN)
        assert [checkpoint.problem for checkpoint in checkpoints] == [None] * len(checkpoints), (seed, crash_at)
        assert {location.step for location in commits if location.step % MILESTONE_EVERY == 0} <= {
            checkpoint.location.step for checkpoint in checkpoints
        }
        assert len({checkpoint.location.step for checkpoint in checkpoints}) >= min(
            keep, len({location.step for location in commits})
        )
        if thorough:
            third.save_durably(step + 1, state_at(THIRD, step + 1), 0)
            assert_gc_leaves_only_checkpoints(store, keep)


def assert_gc_leaves_only_checkpoints(store, keep):
    remove_uncommitted_data(store, find_uncommitted_data(store, RUN, [FIRST, SECOND]))
    manifests = list_checkpoints(store, RUN)
    assert [verify(store, manifest) for manifest in manifests] == [None] * len(manifests)
    assert all(manifest.step % MILESTONE_EVERY == 0 for manifest in manifests[:-keep])
    locations = {CheckpointLocation.of(entry.key) for entry in store.list("")} - {None}
    assert sorted(location.path for location in locations) == sorted(manifest.path for manifest in manifests)


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "keep"), [(0, 1), (1, 2), (2, 1), (3, 2)])
def test_a_crash_at_any_operation_loses_no_commit_in_memory(seed, keep):
    crash_at_every_operation(MemoryStore, seed, keep, saves=3, thorough=True)


@pytest.mark.slow
def test_a_successor_can_stall_at_any_point_of_its_restore():
    """From any point, the superseded worker saves and prunes twice while its successor is paused."""
    for head_start, restore_operations in itertools.product(range(14), range(1, 9)):
        store = MemoryStore()
        commits = run_two_attempts(store, Interleaver([head_start, restore_operations, 1000, 1000]), keep=1, saves=2)
        assert restore_exactly(engine_of(store, THIRD, 1), at_least=max(commits)) == max(commits).step


@pytest.mark.long
@pytest.mark.parametrize("seed", range(4, 100))
def test_a_crash_at_any_operation_loses_no_commit_with_many_more_seeds(seed):
    crash_at_every_operation(MemoryStore, seed, keep=1 + seed % 3, saves=4, thorough=True)


@pytest.mark.slow
def test_a_crash_at_any_operation_loses_no_commit_in_a_folder(tmp_path):
    crash_at_every_operation(lambda: FolderStore(tmp_path / uuid.uuid4().hex), 0, keep=1, saves=1, thorough=True)


@contextmanager
def proxy_for_conditional_writes(monkeypatch, treatment):
    """Yields a proxy in front of the bucket that honours, ignores or rejects conditional headers."""

    def rule(request):
        if treatment == "rejects" and CONDITIONS & request.headers.keys():
            return refusal(501, "NotImplemented")
        if treatment == "ignores":
            request.headers = {name: value for name, value in request.headers.items() if name not in CONDITIONS}
        return proxy.forward(request)

    with proxied(monkeypatch) as proxy:
        proxy.rule = rule
        yield proxy


@pytest.mark.slow
@pytest.mark.parametrize(
    ("treatment", "status", "seed"), [("honours", 412, 1), ("ignores", 200, 2), ("rejects", 501, 3)]
)
def test_a_crash_loses_no_commit_in_a_bucket_whatever_it_does_with_conditional_writes(
    s3_url, monkeypatch, treatment, status, seed
):
    def new_store():
        store = bucket.with_retry_timeout(60)  # This copy shares the client, which is slow to create.
        store.prefix = f"{bucket.prefix}{uuid.uuid4().hex}/"
        return store

    with proxy_for_conditional_writes(monkeypatch, treatment) as proxy:
        bucket = open_store(s3_url)
        crash_at_every_operation(new_store, seed, keep=1, saves=1, thorough=False)
        assert proxy.seen and not any(CONDITIONS & request.headers.keys() for request in proxy.seen)
        assert answer_to_a_conditional_write(bucket) == status


def answer_to_a_conditional_write(bucket):
    """Returns the HTTP status of a write whose condition is false.

    The condition is added after signing, so that the proxy can remove it again.
    """
    bucket.put("taken", b"")
    bucket.client.meta.events.register(
        "before-send.s3", lambda request, **_: request.headers.update({"If-None-Match": "*"})
    )
    try:
        reply = bucket.client.put_object(Bucket=bucket.bucket, Key=bucket.prefix + "taken")
    except ClientError as error:
        reply = error.response
    return reply["ResponseMetadata"]["HTTPStatusCode"]
