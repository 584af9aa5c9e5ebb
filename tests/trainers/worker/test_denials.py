"""A store that denies access for a while costs nothing, and one that goes on costs as little as it can."""

from collections import Counter

import pytest

from orchestrator.storage.open import open_store
from orchestrator.storage.retrying import RetryingStore
from tests.storage.proxy import proxied, refusal
from tests.support import orch_json
from tests.trainers.loops import COUNTING_LOOP

pytestmark = pytest.mark.slow

SAVE = "(cd $ORCH_CHECKPOINT_DIR; mkdir tmp; echo 1 > tmp/state; mv tmp step-5)"
RESULT = "echo done > $ORCH_OUTPUT_DIR/result"
BRIEF = {"max_unsaved_minutes": 0.01}


def denied(request):
    return refusal(403, "InvalidAccessKeyId")


def deny_each_once(gateway, *parts):
    met = Counter()

    def first(request):
        part = next((part for part in parts if part in f"{request.method} {request.path}"), None)
        met[part] += 1
        return part and met[part] == 1

    gateway.fail(10**9, denied, first)
    return met


def test_a_short_denial_is_outlasted_from_the_first_read_to_the_output(rig, gateway):
    rig.script("", "sent.txt")
    parts = ["spec.json", "run.json", "sent.txt", "claim.json", "/output/", "output.json"]
    met = deny_each_once(gateway, *parts)
    worker = rig.create(f"{SAVE}; {RESULT}").start()
    assert worker.ending() == "succeeded"
    assert (worker.output("result"), rig.saved_steps()) == (b"done\n", [5])
    assert all(met[part] > 1 for part in parts)


@pytest.mark.parametrize(
    ("command", "lost", "ending", "steps"),
    [
        (f"{SAVE}; {RESULT}", "/files/", "succeeded", []),
        (f"{SAVE}; {RESULT}", "/output/", "store_failed", [5]),
        (SAVE, "/files/", "store_failed", []),
    ],
)
def test_the_last_save_and_the_output_do_not_fall_together(rig, gateway, command, lost, ending, steps):
    gateway.fail(10**9, denied, lambda request: lost in request.path)
    worker = rig.create(command, checkpoint=BRIEF).start()
    assert (worker.ending(), rig.saved_steps()) == (ending, steps)
    assert ending != "succeeded" or worker.output("result") == b"done\n"
    assert "Access denied" in worker.heartbeat.warnings[-1]


def test_a_loop_outlasts_a_denied_restore_and_writes_its_output_without_its_last_save(rig, gateway):
    rig.script(COUNTING_LOOP)
    met = []

    def refuses(request):
        met.extend(["claim"] * ("claim.json" in request.path))
        return "extra.json" in request.path or ("claim.json" in request.path and len(met) == 2)  # The first: worker's.

    gateway.fail(10**9, denied, refuses)
    worker = rig.create(f"python job.py; {RESULT}", env={"STEPS": "2"}, checkpoint=BRIEF).start()
    assert worker.ending() == "succeeded", rig.log()
    assert (worker.output("result"), len(met)) == (b"done\n", 3)
    assert any("The last step, 2, has no checkpoint" in text for text in worker.heartbeat.warnings)


def test_a_download_that_breaks_and_is_then_denied_goes_on_from_the_same_byte(rig, gateway):
    def fault(request):
        if len(met) > 1:
            return denied(request)
        reply = gateway.forward(request)
        reply.cut_after = 1500
        return reply

    rig.store.put("shard", data := bytes(range(250)) * 20)
    met, waits = gateway.fail(2, fault), []
    with RetryingStore(open_store(rig.store.url), 60, waits.append).open("shard") as stream:
        assert b"".join(iter(lambda: stream.read(1000), b"")) == data
    assert waits


def test_the_trainer_outlasts_denied_data_and_exports_without_its_last_save(tiny_recipe, s3_url, monkeypatch, tmp_path):
    asked = Counter()

    def refuses(request):
        training = any("heartbeat.json" in seen.path and seen.method == "PUT" for seen in proxy.seen)
        if training and request.method == "GET" and "/_data/" in request.path:
            asked[request.path] += 1
            return asked[request.path] == 1
        return "/step-00000002-" in request.path

    sets = ["--set", "train.steps=2", "--set", "checkpoint.max_unsaved_minutes=0.02"]
    with proxied(monkeypatch) as proxy:
        proxy.fail(10**9, denied, refuses)
        assert orch_json("launch", tiny_recipe, "--provider", "local", "--store", s3_url, *sets)["state"] == "succeeded"
        assert orch_json("export", "tiny", tmp_path / "out", "--store", s3_url)["step"] == 2
    assert asked and min(asked.values()) > 1
