"""Tests two workers as the nodes of one attempt."""

import socket

import pytest

from tests.support import wait_until
from tests.trainers.counting_loop import COUNTING_LOOP
from tests.trainers.worker.harness import FOREVER

pytestmark = pytest.mark.slow


def start_both(harness):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    env = {"SKYPILOT_NUM_NODES": "2", "SKYPILOT_NODE_IPS": "127.0.0.1\n127.0.0.1", "PET_MASTER_PORT": str(port)}
    keys = harness.attempt()
    return [harness.start(keys, env=env | {"SKYPILOT_NODE_RANK": str(node)}) for node in (0, 1)]


def test_a_notice_on_one_node_saves_on_all_and_a_lost_node_is_not_a_job_error(harness):
    harness.script(COUNTING_LOOP)
    first, second = start_both(harness.create("torchrun job.py", checkpoint={"every_steps": 10**6}))
    first.wait_for_step(3)
    second.process.terminate()
    assert first.ending() == "notice"
    assert harness.saved_steps() == [stopped_at := first.heartbeat.step]
    assert second.process.wait(timeout=180) == 0
    assert "[node 1] rank 1 of 2 starts at 0" in harness.log()

    first, second = start_both(harness)
    assert first.wait_for_step(stopped_at + 3).from_step == stopped_at
    second.kill_tree()
    assert first.ending() == "killed"


def test_an_error_on_another_node_comes_with_its_traceback(harness):
    first, _ = start_both(
        harness.create(f"""[ $PET_NODE_RANK = 0 ] || python -c 'raise KeyError("mine")'\n{FOREVER}""")
    )
    outcome = first.outcome()
    assert outcome.kind == "error"
    assert outcome.message.startswith("Node 1: ") and "KeyError: 'mine'" in outcome.message


def test_an_error_that_follows_the_loss_of_a_node_is_reported_as_that_loss(harness, tmp_path):
    first, second = start_both(harness.create(f"echo up; until [ -e {tmp_path}/lost ]; do sleep 0.1; done; exit 1"))
    wait_until(lambda: "[node 1] up" in harness.log(), "both nodes")
    second.kill_tree()
    (tmp_path / "lost").touch()
    assert (first.ending(), first.heartbeat.outcome.message) == ("killed", "Node 1 was lost.")


def test_a_node_that_waits_for_a_lost_one_ends_by_itself(harness):
    first, second = start_both(harness.create(f"echo up; {FOREVER}"))
    wait_until(lambda: "[node 1] up" in harness.log(), "both nodes")
    first.kill_tree()
    assert second.process.wait(timeout=180) == 0
