"""Tests a real worker as a standby, and a worker whose allowance is cut to make room for a standby."""

import time

from orchestrator.runs.records import codec
from orchestrator.runs.records.layout import AttemptKeys, RunKeys
from orchestrator.runs.records.messages import Heartbeat
from tests.support import wait_until
from tests.trainers.worker.harness import FOREVER, RUN
from tests.trainers.worker.test_worker import SAVES_ON_SIGTERM


def wait_for_heartbeats(worker, count=6):
    seen = worker.heartbeat.count
    return worker.wait_for(lambda heartbeat: heartbeat.count > seen + count, "more heartbeats")


def test_a_standby_sets_up_early_and_starts_from_the_last_save_when_it_is_promoted(harness, tmp_path):
    harness.script(SAVES_ON_SIGTERM)
    harness.create(setup=f"echo setting up; echo once >> {tmp_path}/set-ups", limits={"stall_minutes": 60})
    first = harness.start()
    first.wait_for_step(7)
    second = harness.start(standby=True)
    second.wait_for(lambda heartbeat: heartbeat.ready_at, "the standby to be ready")
    second.write_control(stall_minutes=0.01)  # Waiting for promotion does not count as a hang.
    assert wait_for_heartbeats(second, 12).standby
    assert (tmp_path / "set-ups").read_text().split() == ["once", "once"]
    assert not harness.store.list(second.keys.checkpoints) and not harness.store.list(second.keys.logs)
    second.write_control()

    first.write_control(stop="move")
    assert first.ending() == "move"
    second.promote()
    assert (
        second.wait_for(
            lambda heartbeat: heartbeat.from_step is not None and not heartbeat.standby, "the restore"
        ).from_step
        == 7
    )
    wait_until(lambda: harness.log().count("setting up") == 2, "the standby's log")


def test_a_standby_that_was_given_up_is_no_successor(harness):
    harness.create(FOREVER)
    dropped = AttemptKeys(RUN, "000001-ffffff")
    codec.write(harness.store, dropped.heartbeat, Heartbeat(count=1, at=0, started_at=0, standby=True))
    assert harness.start().wait_for_step(1).outcome is None
    assert len(harness.store.folders(RunKeys(RUN).attempts)) == 2


def test_an_allowance_cut_is_confirmed_once_the_watchdog_has_it_and_stale_or_late_cuts_are_ignored(harness, tmp_path):
    watchdog, now = tmp_path / "watchdog", int(time.time())

    def ends_in_s():
        return round(int(watchdog.read_text()) - now, -2)

    worker = harness.create(FOREVER).start(expires_at=now + 9000, env={"ORCH_WATCHDOG_FILE": str(watchdog)})
    assert worker.wait_for_step(1).cuts == 0
    worker.write_control(expires_at=now + 3000, cuts=1)
    worker.wait_for(lambda heartbeat: heartbeat.cuts == 1, "the confirmation")
    assert ends_in_s() == 3000
    for ignored_control in ({"expires_at": now + 9000}, {"expires_at": now, "cuts": 2}):
        worker.write_control(**ignored_control)
        assert (wait_for_heartbeats(worker).cuts, ends_in_s()) == (1, 3000)
    worker.write_control(expires_at=now + 5000, cuts=2)
    wait_until(lambda: ends_in_s() == 5000, "the extension")
