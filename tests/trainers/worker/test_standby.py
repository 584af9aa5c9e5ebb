"""A real worker as a spare, and one that gives part of its allowance back to make room for a spare."""

import time

from orchestrator.runs.records import codec
from orchestrator.runs.records.layout import AttemptKeys, RunKeys
from orchestrator.runs.records.messages import Heartbeat
from tests.support import wait_until
from tests.trainers.worker.rig import FOREVER, RUN
from tests.trainers.worker.test_worker import SAVES_ON_SIGTERM


def beats_on(worker, count=6):
    seen = worker.heartbeat.count
    return worker.wait_for(lambda heartbeat: heartbeat.count > seen + count, "more heartbeats")


def test_a_spare_sets_up_ahead_and_starts_from_the_last_save_when_its_turn_comes(rig, tmp_path):
    rig.script(SAVES_ON_SIGTERM)
    rig.create(setup=f"echo setting up; echo once >> {tmp_path}/set-ups", limits={"stall_minutes": 60})
    first = rig.start()
    first.wait_for_step(7)
    second = rig.start(standby=True)
    second.wait_for(lambda heartbeat: heartbeat.ready_at, "its being ready")
    second.order(stall_minutes=0.01)  # Waiting is no hang.
    assert beats_on(second, 12).standby
    assert (tmp_path / "set-ups").read_text().split() == ["once", "once"]
    assert not rig.store.list(second.keys.checkpoints) and not rig.store.list(second.keys.logs)
    second.order()

    first.order(stop="move")
    assert first.ending() == "move"
    second.give_turn()
    assert (
        second.wait_for(
            lambda heartbeat: heartbeat.from_step is not None and not heartbeat.standby, "the restore"
        ).from_step
        == 7
    )
    wait_until(lambda: rig.log().count("setting up") == 2, "the spare's log")


def test_a_spare_that_was_given_up_is_no_successor(rig):
    rig.create(FOREVER)
    dropped = AttemptKeys(RUN, "000001-ffffff")
    codec.write(rig.store, dropped.heartbeat, Heartbeat(count=1, at=0, started_at=0, standby=True))
    assert rig.start().wait_for_step(1).outcome is None
    assert len(rig.store.folders(RunKeys(RUN).attempts)) == 2


def test_a_cut_is_confirmed_once_the_watchdog_has_it_and_neither_undone_nor_taken_too_late(rig, tmp_path):
    watchdog, now = tmp_path / "watchdog", int(time.time())

    def ends_in_s():
        return round(int(watchdog.read_text()) - now, -2)

    worker = rig.create(FOREVER).start(expires_at=now + 9000, env={"ORCH_WATCHDOG_FILE": str(watchdog)})
    assert worker.wait_for_step(1).cuts == 0
    worker.order(expires_at=now + 3000, cuts=1)
    worker.wait_for(lambda heartbeat: heartbeat.cuts == 1, "the confirmation")
    assert ends_in_s() == 3000
    for void in ({"expires_at": now + 9000}, {"expires_at": now, "cuts": 2}):
        worker.order(**void)
        assert (beats_on(worker).cuts, ends_in_s()) == (1, 3000)
    worker.order(expires_at=now + 5000, cuts=2)
    wait_until(lambda: ends_in_s() == 5000, "the extension")
