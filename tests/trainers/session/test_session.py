"""Tests sessions under a real worker with the real checkpoint engine, and under real torchrun for two ranks."""

import os
import re
import signal
import time

import pytest

from orchestrator.runs.records.offers import Candidate, Offer
from orchestrator.runs.streams.metrics import read_metrics
from tests.storage.proxy import refusal
from tests.support import wait_until
from tests.trainers.counting_loop import COUNTING_LOOP
from tests.trainers.worker.harness import RUN

pytestmark = pytest.mark.slow
NO_PERIODIC_SAVES = {"every_steps": 10**6}


@pytest.fixture(autouse=True)
def _script(harness):
    harness.script(COUNTING_LOOP)


def pid_of(harness, rank, from_step):
    return int(
        wait_until(lambda: re.search(rf"rank {rank} of \d starts at {from_step} as (\d+)", harness.log()), "a pid")[1]
    )


def stop_and_resume(harness, stops, **attempt):
    """Checks that each way of stopping loses no step, and that the next attempt continues from there."""
    step = 0
    for reason, stop in stops:
        worker = harness.start(**attempt)
        assert worker.wait_for_step(step + 3).from_step == step
        stop(worker, step)
        assert worker.ending() == reason, harness.log()
        step = worker.heartbeat.step
        assert harness.saved_steps()[-1] == worker.heartbeat.checkpoint_step == step
        assert (worker.heartbeat.notice_at is not None) == (reason == "notice")
    assert read_metrics(harness.store, RUN).step.tolist() == list(range(1, step + 1))
    assert "the loop is over" not in harness.log()


def test_one_rank_saves_before_every_kind_of_stop(harness):
    stops = [
        ("notice", lambda worker, step: worker.process.terminate()),
        ("notice", lambda worker, step: os.kill(pid_of(harness, 0, step), signal.SIGTERM)),
        ("cancel", lambda worker, step: worker.write_control(stop="cancel")),
        # The machine's 1,000 s are worth less than the 2 GB that a save is expected to send.
        ("budget", lambda worker, step: worker.write_control(expires_at=time.time() + 1000)),
    ]
    candidate = Candidate(offer=Offer(provider="local", usd_per_hour=1), upload_usd_per_gb=1, checkpoint_gb=2)
    stop_and_resume(harness.create(checkpoint=NO_PERIODIC_SAVES), stops[3:] + stops[:3], candidate=candidate)


def test_the_control_record_can_make_a_job_save_more_often_than_its_recipe_says(harness):
    worker = harness.create(checkpoint=NO_PERIODIC_SAVES).start()
    assert worker.wait_for_step(3).checkpoint_step is None
    worker.write_control(save_every_s=0.1)
    first = worker.wait_for(lambda heartbeat: heartbeat.checkpoint_step, "a save").checkpoint_step
    worker.wait_for(lambda heartbeat: heartbeat.checkpoint_step > first, "another save")


def test_two_ranks_agree_on_a_step_whoever_gets_the_signal(harness):
    stops = [
        ("notice", lambda worker, step: os.kill(pid_of(harness, 1, step), signal.SIGTERM)),
        ("notice", lambda worker, step: worker.signal_tree(signal.SIGTERM)),
    ]
    stop_and_resume(harness.create("torchrun job.py; true", checkpoint=NO_PERIODIC_SAVES), stops, ranks=2)


def test_torchrun_is_given_longer_than_its_usual_30_seconds(harness):
    check = "from torch.distributed.launcher.api import LaunchConfig as C; assert C(1, 1, 1).shutdown_timeout > 3600"
    assert harness.create(f"python -c '{check}'").start().ending() == "succeeded"


def test_a_rank_that_is_sigkilled_is_neither_an_error_nor_a_notice(harness):
    worker = harness.create("torchrun job.py").start(ranks=2)
    worker.wait_for_step(3)
    os.kill(pid_of(harness, 1, 0), signal.SIGKILL)
    assert (worker.ending(), worker.heartbeat.notice_at) == ("killed", None)


def test_one_ranks_error_is_reported_and_not_the_error_that_it_causes_on_the_other(harness):
    worker = harness.create("torchrun job.py", env={"FAIL_AT": "1:4", "FAIL_WITH": "KeyError('mine')"}).start(ranks=2)
    outcome = worker.outcome()
    assert (outcome.kind, worker.heartbeat.notice_at) == ("error", None)
    assert outcome.message.startswith("KeyError: 'mine'") and 'job.py", line' in outcome.message


def test_intervals_add_up_and_running_out_of_gpu_memory_is_named(harness):
    rules = {"every_steps": 10, "every_epoch": True, "keep_every_steps": 4, "keep": 99}
    env = {"FAIL_AT": "0:15", "FAIL_WITH": "torch.OutOfMemoryError('CUDA out of memory. Tried to allocate 2 GiB')"}
    worker = harness.create(checkpoint=rules, env=env).start()
    assert worker.ending() == "out_of_memory"
    assert harness.saved_steps() == [4, 7, 8, 10, 12, 13]
    assert worker.heartbeat.tokens == 140 and worker.heartbeat.tokens_per_second == pytest.approx(
        10 / worker.heartbeat.step_s
    )


def test_a_job_that_hangs_logs_its_stack(harness):
    env = {"FAIL_AT": "0:3", "FAIL_WITH": "time.sleep(900)"}
    worker = harness.create(limits={"stall_minutes": 0.2}, env=env).start()
    assert (worker.ending(), worker.heartbeat.step) == ("hung", 2)
    assert 'job.py", line' in harness.log()


def test_saves_that_keep_failing_stop_the_run_cleanly(harness, store_proxy):
    worker = harness.create(checkpoint={"every_minutes": 0.005, "max_unsaved_minutes": 0.05}).start()
    worker.wait_for(lambda heartbeat: heartbeat.checkpoint_step, "a save by the clock")
    store_proxy.fail(10**9, lambda request: refusal(503, "SlowDown"), lambda request: "/checkpoints/" in request.path)

    outcome = worker.outcome()
    assert outcome.kind == "store_failed"
    assert "max_unsaved_minutes" in outcome.message and "orch resume job" in outcome.message
    assert worker.heartbeat.step > harness.saved_steps()[-1]
