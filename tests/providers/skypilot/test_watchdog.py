"""Tests when the watchdog decides to delete its machine; the deletion itself is tested on the test cloud."""

import json
import math
import os
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from unittest.mock import Mock

import pytest

from orchestrator.providers.bootstrap import watchdog
from orchestrator.providers.bootstrap.watchdog import Observation, reason_to_delete, watch


@pytest.mark.parametrize(
    ("observation", "reason"),
    [
        (Observation(left_s=math.inf, ended_s=None, silent_s=1799), None),
        (Observation(left_s=600, ended_s=119, silent_s=119), None),
        (Observation(left_s=2, ended_s=None, silent_s=0), "its allowance has ended"),
        (Observation(left_s=600, ended_s=120, silent_s=120), "its job has ended"),
        (Observation(left_s=600, ended_s=None, silent_s=1800), "its job shows no sign of life"),
    ],
)
def test_a_machine_is_deleted_once_its_allowance_ends_or_its_job_ends_or_goes_silent(observation, reason):
    assert reason_to_delete(observation, idle_s=120, silent_s=1800) == reason


def arm(state, pid, deadline="", silent_for_s=0):
    """Writes the files that the watchdog reads into the folder `state`, for a job that has started."""
    (state / "pid").write_text(str(pid))
    (state / "deadline").write_text(deadline)
    (state / "deadline.alive").touch()
    (state / "started").touch()
    os.utime(state / "deadline.alive", (time.time() - silent_for_s,) * 2)
    (state / "watch.json").write_text(json.dumps({"provider": "lambda", "idle_s": 0.1, "silent_s": 1800}))


def test_a_job_that_died_and_was_never_reaped_has_ended(tmp_path):
    with subprocess.Popen([sys.executable, "-c", ""]) as job:
        arm(tmp_path, job.pid)
        assert watch(tmp_path, threading.Event()) == ("lambda", "its job has ended")


def test_a_machine_that_is_shut_down_is_deleted_as_soon_as_its_job_has_ended(tmp_path):
    """Nebius and Azure would only stop such a machine, and bill for its disk."""
    arm(tmp_path, pid=0, deadline=str(time.time() + watchdog.DELETE_S + 2))
    (tmp_path / "watch.json").write_text(json.dumps({"provider": "nebius", "idle_s": 120, "silent_s": 1800}))
    (shutting_down := threading.Event()).set()
    assert watch(tmp_path, shutting_down) == ("nebius", "its job has ended")


def test_a_failed_set_up_is_given_time_to_be_read(tmp_path, monkeypatch):
    monkeypatch.setattr(watchdog, "SET_UP_IDLE_S", math.inf)
    arm(tmp_path, pid=0, deadline=str(time.time() + watchdog.DELETE_S + 1))
    (tmp_path / "started").unlink()
    assert watch(tmp_path, threading.Event()) == ("lambda", "its allowance has ended")


@pytest.mark.parametrize(
    ("answers", "result"),
    [
        ([[], OSError("busy"), ["this node"]], "ok"),
        ([[]] * 5, "With the key or role that it has, lambda lists no machine named ours."),
        ([OSError("Access\ndenied")] * 5, "OSError: Access denied"),
    ],
)
def test_the_self_check_waits_out_a_slow_listing_and_otherwise_names_the_cause(tmp_path, monkeypatch, answers, result):
    arm(tmp_path, os.getpid())
    monkeypatch.setattr(watchdog, "SELF_CHECK_WAIT_S", 0)
    monkeypatch.setattr(watchdog, "own_machine", lambda _: (api, "ours"))
    api = Mock(nodes=Mock(side_effect=answers))
    watchdog.run_self_check(tmp_path)
    assert (tmp_path / "proof").read_text() == f"{result}\n"


def test_a_live_job_that_is_silent_counts_as_hung(tmp_path):
    arm(tmp_path, os.getpid(), deadline="damaged", silent_for_s=2000)
    assert watch(tmp_path, threading.Event()) == ("lambda", "its job shows no sign of life")


@pytest.mark.parametrize(("store_ahead_s", "reason"), [(900, "its allowance has ended"), (-900, "its job has ended")])
def test_the_allowance_ends_by_the_stores_clock(tmp_path, store_ahead_s, reason):
    class Refusal(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response_only(403)
            self.send_header("Date", self.date_time_string(time.time() + store_ahead_s))
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Refusal) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        arm(tmp_path, pid=0, deadline=str(time.time() + store_ahead_s / 2))
        settings = {"provider": "lambda", "idle_s": 0.1, "silent_s": 1800}
        (tmp_path / "watch.json").write_text(
            json.dumps(settings | {"clock_url": f"http://127.0.0.1:{server.server_port}"})
        )
        assert watch(tmp_path, threading.Event()) == ("lambda", reason)
