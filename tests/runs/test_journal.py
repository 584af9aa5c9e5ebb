"""The journal, the lease that guards it, and the status that is read from it."""

import json
import threading
from contextlib import suppress

import pytest

from orchestrator.cli.summary import activity
from orchestrator.messages.errors import InputError
from orchestrator.runs import lease
from orchestrator.runs.clock import Clock
from orchestrator.runs.journal import Journal, load_spec, load_state
from orchestrator.runs.lease import AlreadySupervised, Lease
from orchestrator.runs.records import codec
from orchestrator.runs.records.layout import RunKeys
from orchestrator.runs.records.state import Event
from orchestrator.runs.status import Status, list_statuses, read_status
from tests.policy.cases import NOW, SPOT, attempt, heartbeat, spec, state

KEYS = RunKeys("run")


class SkippingClock(Clock):
    """A clock that jumps ahead in place of sleeping."""

    ahead_s = 0.0

    def now(self):
        return super().now() + self.ahead_s

    def sleep(self, seconds):
        self.ahead_s += seconds


def write_run(store, name="run", events=()):
    """Stores a run with these events, and returns its state."""
    codec.write(store, RunKeys(name).spec, spec().replace(recipe=spec().recipe.model_copy(update={"name": name})))
    with Lease(store, name, Clock()) as held:
        journal = Journal(held)
        for event in events:
            journal.record(event)
    return journal.state


def test_of_racing_supervisors_exactly_one_gets_the_run(store):
    start, decided, holders = threading.Barrier(6), [], []

    def race():
        start.wait()
        with suppress(AlreadySupervised), Lease(store, "run", Clock(), ttl_s=12) as held:
            holders.append(held.epoch)
            for _ in range(2000):
                held.recheck()
                if len(decided) + len(holders) == 6:
                    return
                Clock().sleep(0.05)
        decided.append(1)

    threads = [threading.Thread(target=race) for _ in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(holders) == 1  # The holder's epoch may be above 1, if it saw a claim that was then withdrawn.
    assert lease.holder(store, "run", Clock().now()) is None


def test_a_supervisor_that_slept_yields_and_its_last_event_does_not_count(store):
    sleeper = Journal(Lease(store, "run", Clock()).__enter__())
    with Lease(store, "run", SkippingClock()) as held:
        Journal(held).record(Event(state="running"))
        store.delete([KEYS.summary])
        store.put(f"{KEYS.events}00000001-{sleeper.lease.epoch:06d}.json", codec.encode(Event(seq=1, state="failed")))
        with pytest.raises(AlreadySupervised):
            sleeper.lease.recheck()
    assert load_state(store, "run").state == "running"


@pytest.mark.parametrize("damage", [None, b"{", b"[" * 100_000])
def test_the_summary_is_rebuilt_from_the_events(store, damage):
    state = write_run(store, events=[attempt(1, SPOT, "preempted"), attempt(2, SPOT), Event(checkpoint_step=5)])
    store.put(KEYS.summary, damage) if damage else store.delete([KEYS.summary])
    assert load_state(store, "run") == state


def test_a_run_with_no_summary_is_listed_and_other_folders_are_not(store):
    write_run(store, events=[attempt(1, SPOT, "succeeded"), Event(verdict="succeeded", state="succeeded")])
    store.delete([KEYS.summary])
    store.put("datasets/events/train.jsonl", b"{}")
    assert [(row["run"], row["state"]) for row in list_statuses(store)] == [("run", "succeeded")]


def test_a_newer_format_is_refused_by_name_and_does_not_hide_other_runs(store):
    for name in ("run", "other"):
        write_run(store, name, [Event(state="pending")])
    store.put(KEYS.spec, json.dumps(json.loads(store.get(KEYS.spec)) | {"format": 99}).encode())
    with pytest.raises(codec.NewerFormat, match=r"run\.json has format 99.*Upgrade"):
        load_spec(store, "run")
    assert [(row["run"], "error" in row) for row in list_statuses(store)] == [("run", True), ("other", False)]


def test_a_mistyped_name_gets_a_suggestion(store):
    write_run(store, "llama7b-lora")
    with pytest.raises(InputError, match="Did you mean llama7b-lora"):
        load_spec(store, "llama7b_lora")
    with pytest.raises(InputError, match="not its recipe"):
        load_spec(store, "recipes/llama7b_lora.yaml")


def test_status_shows_a_dead_supervisor_and_what_may_still_be_billing(store):
    write_run(store, events=[attempt(1, SPOT, "cancelled", gone=False), Event(state="running", verdict="cancelled")])
    status = read_status(store, "run").to_json()
    assert (status["state"], status["supervisor"], status["may_still_be_billing"]) == ("running", "dead", ["m1"])


def test_a_worker_that_fell_silent_is_not_simply_said_to_be_training():
    run = state(attempt(1, SPOT, heartbeat=heartbeat(phase="training")))
    assert activity(Status(spec(), run, NOW + 5)) == f"training on {SPOT.offer}"
    assert activity(Status(spec(), run, NOW + 600)) == f"training on {SPOT.offer}, last heard 10 min ago"


def test_listing_finished_runs_again_reads_only_the_index(store, monkeypatch):
    for number in range(5):
        write_run(store, f"run{number}", [attempt(1, SPOT, "succeeded"), Event(verdict="succeeded", state="succeeded")])
    first, read, real = list_statuses(store), [], store.get
    monkeypatch.setattr(store, "get", lambda key, *limit: read.append(key) or real(key, *limit))
    assert list_statuses(store) == first and read == ["_index.json"]
    write_run(store, "run3", [Event(resumed=True, state="recovering")])
    assert [row["state"] for row in list_statuses(store)].count("recovering") == 1
