"""Tests how a worker detects a provider's preemption notice, and how long its job keeps training afterwards."""

import threading
import time

import pytest

from orchestrator.recipe.schema import Recipe
from orchestrator.runs.records.messages import Heartbeat
from orchestrator.runs.records.offers import THIS_COMPUTER, Candidate, Offer
from tests.support import wait_until
from tests.trainers.worker.fake_metadata import GONE_AT, serving
from tests.trainers.worker.harness import FOREVER
from trainers.worker import preemption
from trainers.worker.preemption import can_keep_training


@pytest.fixture
def service():
    with serving() as server:
        yield server


class FastPollingEvent(threading.Event):
    """Waits 10 ms whatever the timeout, so that the watcher polls quickly."""

    def wait(self, timeout=None):
        return super().wait(0.01)


@pytest.mark.parametrize("provider", ["aws", "gcp", "azure"])
def test_a_notice_is_detected_and_nothing_else_is_taken_for_one(service, provider, monkeypatch):
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:1")
    monkeypatch.setenv("no_proxy", "")
    notices, warnings, done = [], [], FastPollingEvent()
    threading.Thread(
        target=preemption.watch_for_notice, args=[provider, service.url, done, notices.append, warnings.append]
    ).start()
    try:
        wait_until(lambda: len(service.paths) > 5, "some polls")
        service.garbled = True
        wait_until(lambda: warnings or provider == "gcp", "a warning")
        service.garbled, service.token = False, "second"
        assert not notices
        service.preempted, asked_at = True, time.time()
        wait_until(lambda: notices, "the notice")
    finally:
        done.set()
    assert asked_at + 25 < notices[0] < time.time() + 30 if provider == "gcp" else notices == [GONE_AT]


def test_a_providers_own_address_is_only_for_its_rented_spot_machines():
    assert preemption.metadata_url(Offer(provider="aws", spot=True)) == "http://169.254.169.254"
    assert preemption.metadata_url(Offer(provider="aws", spot=True, capabilities=THIS_COMPUTER)) is None
    assert preemption.metadata_url(Offer(provider="aws", spot=False)) is None
    assert preemption.metadata_url(Offer(provider="runpod", spot=True)) is None


@pytest.mark.parametrize("provider", ["azure", "runpod"])
def test_a_worker_asks_its_own_provider_only(harness, service, provider):
    env = {f"ORCH_{name}_METADATA_URL": service.url for name in ("AWS", "GCP", "AZURE")}
    worker = harness.create(FOREVER).start(
        candidate=Candidate(offer=Offer(provider=provider, spot=True, capabilities=THIS_COMPUTER)), env=env
    )
    worker.wait_for_step(1)
    if provider == "azure":
        service.preempted = True
        assert (worker.ending(), worker.heartbeat.notice_at) == ("notice", GONE_AT)
    assert {path.split("/")[1] for path in service.paths} == ({"metadata"} if provider == "azure" else set())


def test_a_rebalance_warning_is_reported_and_stops_nothing(harness, service):
    service.at_risk = True
    candidate = Candidate(offer=Offer(provider="aws", spot=True, capabilities=THIS_COMPUTER))
    worker = harness.create(FOREVER).start(candidate=candidate, env={"ORCH_AWS_METADATA_URL": service.url})
    warned = worker.wait_for(lambda heartbeat: heartbeat.at_risk_since and heartbeat.step, "the warning")
    assert worker.wait_for(lambda heartbeat: heartbeat.count > warned.count + 2, "more heartbeats").notice_at is None
    service.preempted = True
    assert (worker.ending(), worker.heartbeat.notice_at) == ("notice", GONE_AT)


@pytest.mark.parametrize(
    ("settings", "fields", "left_s", "expected"),
    [
        ({}, {}, 120, True),
        ({}, {}, 45, False),
        ({}, {"save_s": 45}, 120, False),
        ({}, {"step_s": 45}, 120, False),
        ({}, {"save_s": None}, 120, False),
        ({}, {"save_s": None, "checkpoint_bytes": 500_000_000}, 120, True),
        ({}, {"save_s": None, "checkpoint_bytes": 5_000_000_000}, 120, False),
        ({"train": {"eval_every_steps": 100}}, {"step": 190}, 120, True),
        ({"train": {"eval_every_steps": 100}}, {"step": 198}, 120, False),
        ({"train": {"eval_every_steps": 100}}, {"step": 200}, 120, False),
        ({"command": "python job.py"}, {}, 120, False),
    ],
)
def test_a_job_trains_on_only_while_its_last_save_is_sure_to_fit(settings, fields, left_s, expected):
    heartbeat = Heartbeat(count=1, at=0, started_at=0, phase="training", step=50, step_s=2, save_s=10).replace(**fields)
    candidate = Candidate(offer=Offer(provider="aws"))
    assert can_keep_training(Recipe(name="run", **settings), candidate, heartbeat, left_s) is expected
