"""Tests that a short denial of access to the store costs nothing, and that a lasting one costs as little as it can."""

from collections import Counter

import pytest

from orchestrator.storage.open import open_store
from orchestrator.storage.retrying import RetryingStore
from tests.storage.proxy import proxied, refusal
from tests.support import orch_json
from tests.trainers.counting_loop import COUNTING_LOOP

pytestmark = pytest.mark.slow

SAVE = "(cd $ORCH_CHECKPOINT_DIR; mkdir tmp; echo 1 > tmp/state; mv tmp step-5)"
RESULT = "echo done > $ORCH_OUTPUT_DIR/result"
SHORT_UNSAVED_LIMIT = {"max_unsaved_minutes": 0.01}


def denied(request):
    return refusal(403, "InvalidAccessKeyId")


def deny_each_once(store_proxy, *parts):
    """Denies the first request that contains each of `parts`, and returns a live count of requests by part."""
    hits = Counter()

    def first(request):
        part = next((part for part in parts if part in f"{request.method} {request.path}"), None)
        hits[part] += 1
        return part and hits[part] == 1

    store_proxy.fail(10**9, denied, first)
    return hits


def test_a_short_denial_is_outlasted_from_the_first_read_to_the_output(harness, store_proxy):
    harness.script("", "sent.txt")
    parts = ["spec.json", "run.json", "sent.txt", "claim.json", "/output/", "output.json"]
    hits = deny_each_once(store_proxy, *parts)
    worker = harness.create(f"{SAVE}; {RESULT}").start()
    assert worker.ending() == "succeeded"
    assert (worker.output("result"), harness.saved_steps()) == (b"done\n", [5])
    assert all(hits[part] > 1 for part in parts)


@pytest.mark.parametrize(
    ("command", "lost", "ending", "steps"),
    [
        (f"{SAVE}; {RESULT}", "/files/", "succeeded", []),
        (f"{SAVE}; {RESULT}", "/output/", "store_failed", [5]),
        (SAVE, "/files/", "store_failed", []),
    ],
)
def test_a_denied_last_save_and_a_denied_output_do_not_lose_each_other(
    harness, store_proxy, command, lost, ending, steps
):
    store_proxy.fail(10**9, denied, lambda request: lost in request.path)
    worker = harness.create(command, checkpoint=SHORT_UNSAVED_LIMIT).start()
    assert (worker.ending(), harness.saved_steps()) == (ending, steps)
    assert ending != "succeeded" or worker.output("result") == b"done\n"
    assert "Access denied" in worker.heartbeat.warnings[-1]


def test_a_loop_outlasts_a_denied_restore_and_writes_its_output_without_its_last_save(harness, store_proxy):
    harness.script(COUNTING_LOOP)
    hits = []

    def refuses(request):
        hits.extend(["claim"] * ("claim.json" in request.path))
        # The first request for the claim is the worker's, and the second is the loop's.
        return "extra.json" in request.path or ("claim.json" in request.path and len(hits) == 2)

    store_proxy.fail(10**9, denied, refuses)
    worker = harness.create(f"python job.py; {RESULT}", env={"STEPS": "2"}, checkpoint=SHORT_UNSAVED_LIMIT).start()
    assert worker.ending() == "succeeded", harness.log()
    assert (worker.output("result"), len(hits)) == (b"done\n", 3)
    assert any("The last step, 2, has no checkpoint" in text for text in worker.heartbeat.warnings)


def test_a_download_that_breaks_and_is_then_denied_goes_on_from_the_same_byte(harness, store_proxy):
    def fault(request):
        if len(hits) > 1:
            return denied(request)
        reply = store_proxy.forward(request)
        reply.cut_after = 1500
        return reply

    harness.store.put("shard", data := bytes(range(250)) * 20)
    hits, waits = store_proxy.fail(2, fault), []
    with RetryingStore(open_store(harness.store.url), 60, waits.append).open("shard") as stream:
        assert b"".join(iter(lambda: stream.read(1000), b"")) == data
    assert waits


def test_the_trainer_outlasts_denied_data_and_exports_without_its_last_save(tiny_recipe, s3_url, monkeypatch, tmp_path):
    data_reads = Counter()

    def refuses(request):
        training = any("heartbeat.json" in seen.path and seen.method == "PUT" for seen in proxy.seen)
        if training and request.method == "GET" and "/_data/" in request.path:
            data_reads[request.path] += 1
            return data_reads[request.path] == 1
        return "/step-00000002-" in request.path

    sets = ["--set", "train.steps=2", "--set", "checkpoint.max_unsaved_minutes=0.02"]
    with proxied(monkeypatch) as proxy:
        proxy.fail(10**9, denied, refuses)
        assert orch_json("launch", tiny_recipe, "--provider", "local", "--store", s3_url, *sets)["state"] == "succeeded"
        assert orch_json("export", "tiny", tmp_path / "out", "--store", s3_url)["step"] == 2
    assert data_reads and min(data_reads.values()) > 1
