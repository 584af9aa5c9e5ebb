"""Tests how a worker tracks its job's progress, its allowance and stalls."""

from types import SimpleNamespace

import pytest

from orchestrator.runs.records.messages import Heartbeat
from orchestrator.runs.records.offers import Candidate, Offer
from trainers.session.link import FileTail, Report
from trainers.worker.allowance import compute_allowance
from trainers.worker.progress import Progress
from trainers.worker.stall import BUSY_GRACE, StallClock


@pytest.fixture
def progress():
    return Progress(lambda *row: None, lambda text: None)


def test_speed_leaves_out_the_warm_up(progress):
    for step, at in enumerate([100, 190, 192, 194, 196], 1):
        progress.apply_report(Report(step=step, at=at, values={"tokens": 1000}))
    assert (progress.heartbeat.step_s, progress.heartbeat.tokens_per_second, progress.heartbeat.tokens) == (
        2,
        500,
        5000,
    )


@pytest.mark.parametrize(("wait_s", "warnings"), [(0.8, 1), (0.1, 0)])
def test_a_job_that_mostly_waits_for_data_is_warned_once(progress, wait_s, warnings):
    progress.set(training_since=1.0)
    for step in range(1, 200):
        progress.apply_report(Report(step=step, at=step, values={"data_wait_s": wait_s + step / 2000}))
    assert len(progress.heartbeat.warnings) == warnings


@pytest.mark.parametrize(
    "line", [b"loss=2", b"[1]", b'{"step": -1}', b'{"step": 1e999}', b'{"step": 1.5}', b"[" * 9999]
)
def test_a_bad_metrics_line_is_skipped_with_one_warning(progress, line):
    for text in (line, b'\xef\xbb\xbf{"step": 2.0, "loss": 3, "note": "x", "tokens": NaN}\r', line, b""):
        progress.apply_metrics_line(text)
    assert (progress.heartbeat.step, progress.heartbeat.loss, len(progress.heartbeat.warnings)) == (2, 3, 1)


def test_a_tail_waits_for_the_end_of_a_line_and_survives_a_rewrite(tmp_path):
    file = tmp_path / "lines"
    tail, seen = FileTail(file), []
    for text in ("one\ntw", "one\ntwo\n", "3\n", "4\n", "five\n"):
        file.write_text(text)
        seen += tail.lines()
    assert seen == [b"one", b"two", b"3", b"4", b"five"]


def test_the_stop_leaves_time_and_money_for_the_last_save():
    candidate = Candidate(offer=Offer(provider="aws", usd_per_hour=36), upload_usd_per_gb=0.1, download_usd_per_gb=0.2)
    sizes = {"uploaded_bytes": 10**10, "downloaded_bytes": 10**10, "checkpoint_bytes": 5 * 10**9}
    limit = compute_allowance(
        10_000, candidate, Heartbeat(count=1, at=0, started_at=0, save_s=40, step_s=5, **sizes), saving=True
    )
    assert limit.ends_at == pytest.approx(10_000 - 100 - 200)
    # The margin covers the save in flight, two steps, the last save, and the cost of uploading both saves.
    assert 40 + 10 + 40 + 100 < limit.kill_at - limit.stop_at < 240


def seconds_until_hung(elapsed_s=1, **activity):
    clock = StallClock(60)
    for tick in range(1, 10_000):
        clock.advance(elapsed_s, progressed=False, **activity)
        if clock.hung:
            return tick
    return None


def test_compiling_earns_a_longer_wait_and_a_paused_machine_is_not_hung():
    assert seconds_until_hung(busy=False, busy_grace=BUSY_GRACE) == seconds_until_hung(busy=True, busy_grace=1) == 61
    assert seconds_until_hung(busy=True, busy_grace=BUSY_GRACE) == 240
    assert seconds_until_hung(86_400, busy=False, busy_grace=1) > 10


def test_the_stages_of_a_start_end_with_its_first_step(monkeypatch):
    monkeypatch.setenv("ORCH_BEGAN_AT", "100")
    monkeypatch.setattr("trainers.worker.progress.time", clock := SimpleNamespace(time=lambda: 130))
    progress = Progress(lambda *row: None, lambda text: None)
    phases = {131: "downloading", 135: "starting", 145: "downloading", 150: "restoring", 157: "training"}
    reports = {at: Report(status={"phase": phase}) for at, phase in phases.items()}
    for at, report in (reports | {160: Report(step=1, at=160), 170: Report(status={"phase": "saving"})}).items():
        clock.time = lambda at=at: at
        progress.apply_report(report)
    assert progress.heartbeat.stages == {
        "installing": 30,
        "starting": 11,
        "downloading": 9,
        "restoring": 7,
        "first_step": 3,
    }
