"""Tests that a store that is slow, down, full or denying access does not stop training."""

import threading

import pytest

from orchestrator.checkpoints.catalog import list_checkpoints
from orchestrator.storage.base import StoreDenied, StoreFull, StoreUnavailable
from orchestrator.storage.open import open_store
from tests.checkpoints.saves import FIRST, SECOND
from tests.storage.proxy import proxied, refusal
from tests.support import wait_until
from tests.trainers.checkpoint.states import RUN, MemoryStore, bits, save_steps, state_of
from trainers.checkpoint import timing
from trainers.checkpoint.engine import Checkpointer
from trainers.checkpoint.timing import SaveTiming


class HookedStore(MemoryStore):
    """Calls `before_put` ahead of every write. A test replaces that method to make the write hang or fail."""

    def before_put(self, key):
        pass

    def put(self, key, data):
        self.before_put(key)
        super().put(key, data)


@pytest.fixture
def short_backoff(monkeypatch):
    monkeypatch.setattr(timing, "_MAX_BACKOFF_S", 0.01)


def saved_steps(store):
    return [manifest.step for manifest in list_checkpoints(store, RUN)]


def test_saves_are_skipped_while_one_hangs_and_made_up_for_afterwards(monkeypatch):
    monkeypatch.setattr(timing, "_CREDIT_S", 0.0)
    monkeypatch.setattr(timing, "_QUICK_S", 0.0)
    store, gate, warnings = HookedStore(), threading.Event(), []
    store.before_put = lambda key: gate.wait(120)
    engine = Checkpointer(store, RUN, FIRST, keep=9, on_warning=warnings.append)
    started = []
    for step in (1, 2, 3):
        started.append(engine.save(step, state_of(step)))
        engine.before_update()
    assert started == [True, False, False]
    assert (engine.wait(0), engine.retry_due, engine.unsaved_s > 0) == (False, False, True)
    assert len(warnings) == 1 and "Skipped the save of step 2" in warnings[0]
    gate.set()
    assert engine.wait()
    assert (engine.retry_due, engine.unsaved_s) == (True, 0)
    assert engine.save(4, state_of(4)) and engine.wait() and not engine.retry_due
    assert saved_steps(store) == [1, 4]


def test_a_milestone_is_not_skipped(monkeypatch):
    monkeypatch.setattr(timing, "_CREDIT_S", 0.0)
    monkeypatch.setattr(timing, "_QUICK_S", 0.0)
    store, gate = HookedStore(), threading.Event()
    store.before_put = lambda key: gate.wait(120)
    engine = Checkpointer(store, RUN, FIRST, keep=9, keep_every_steps=2)
    engine.save(1, state_of(1))
    threading.Timer(0.2, gate.set).start()
    assert engine.save(2, state_of(2)) and engine.wait()
    assert saved_steps(store) == [1, 2]


@pytest.mark.parametrize("limit", [0, None])
def test_an_outage_of_the_bucket_costs_a_save_and_nothing_else(s3_url, monkeypatch, short_backoff, limit):
    monkeypatch.setattr("trainers.checkpoint.writer._LIVE_RETRY_TIMEOUT_S", 0.1)
    with proxied(monkeypatch) as proxy:
        store, warnings = open_store(s3_url), []
        save_steps(store, FIRST, 1)
        options = {"on_warning": warnings.append, "retry_timeout_s": 0.1, "buffer_limit_bytes": limit}
        engine = Checkpointer(store, RUN, FIRST, keep=2, **options)
        proxy.fail(10**6, lambda request: refusal(503, "SlowDown"), when=lambda request: "extra" in request.path)
        engine.save(2, state_of(2))
        engine.before_update()
        assert not engine.wait()
        assert isinstance(engine.error, StoreUnavailable) and engine.unsaved_s > 0
        assert "The save of step 2 failed" in warnings[0] and "503" in warnings[0]
        wait_until(lambda: engine.retry_due, "the retry")
        proxy.fail(5, lambda request: None)
        engine.save_durably(3, state_of(3), retry_timeout_s=120)
        assert (engine.error, engine.unsaved_s, engine.retry_due) == (None, 0, False)
        assert saved_steps(store) == [1, 3]
        assert len(store.folders(f"{RUN}/checkpoints/{FIRST}/")) == 2


@pytest.mark.parametrize("error", [StoreDenied("Access denied."), StoreFull("The disk is full.")])
def test_the_last_save_gives_up_with_the_cause(short_backoff, error):
    def refuse(key):
        if key.endswith(".json"):
            raise error

    store = HookedStore()
    store.before_put = refuse
    with pytest.raises(type(error), match=str(error)):
        Checkpointer(store, RUN, FIRST, keep=2).save_durably(1, state_of(1), retry_timeout_s=0.05)
    assert saved_steps(store) == []
    assert bool(store.objects) != isinstance(error, StoreFull)  # A full disk gets its room back.


def test_a_commit_whose_answer_was_lost_keeps_its_data():
    class LosesCommitReply(MemoryStore):
        def put(self, key, data):
            super().put(key, data)
            if key.endswith("manifest.json"):
                raise StoreFull("Full.")

    store, state = LosesCommitReply(), state_of(0)
    with pytest.raises(StoreFull):
        save_steps(store, FIRST, 1)
    assert Checkpointer(store, RUN, SECOND, keep=2).restore(state).step == 1
    assert bits(state) == bits(state_of(1))


def test_bytes_that_were_corrupted_in_transit_are_read_again(s3_url, monkeypatch):
    def corrupt(request):
        reply = proxy.forward(request)
        reply.body = reply.body[::-1]
        return reply

    with proxied(monkeypatch) as proxy:
        store, state = open_store(s3_url), state_of(0)
        save_steps(store, FIRST, 1, 2)
        faults = proxy.fail(1, corrupt, when=lambda request: request.path.endswith(".bin"))
        assert Checkpointer(store, RUN, SECOND, keep=2).restore(state).step == 2
        assert faults and bits(state) == bits(state_of(2))


@pytest.mark.parametrize("save_s", [0.5, 3.0, 12.0, 600.0])
def test_training_gives_a_slow_store_a_small_share_of_its_time(save_s):
    """A save is due after every step of two seconds, for an hour."""
    save_timing, now, commit_at, waited_s, commits = SaveTiming(), 0.0, None, 0.0, 0
    while now < 3600:
        now += 2
        if commit_at and commit_at > now:
            until = min(commit_at, now + save_timing.wait_s(now))
            save_timing.record_wait(now, until)
            waited_s, now = waited_s + until - now, until
        if commit_at and commit_at <= now:
            save_timing.record_commit(commit_at)
            commit_at, commits = None, commits + 1
        if commit_at is None:
            save_timing.record_start(now)
            commit_at = now + save_s
    assert waited_s <= 15 + 0.05 * now
    assert commits >= 3600 // (save_s + 2) - 1
