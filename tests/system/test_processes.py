"""Tests how this computer is kept awake, and how a process is recognised by its start time."""

import os
import sys

import psutil
import pytest

from orchestrator.system.processes import find_process, process_start_time, staying_awake
from tests.support import wait_until


def test_a_mac_is_kept_awake_for_as_long_as_this_process_supervises(tmp_path, monkeypatch):
    (tmp_path / "caffeinate").write_text('#!/bin/sh\necho "$$ $*" > new && mv new call\nexec sleep 100\n')
    monkeypatch.chdir(tmp_path)
    (tmp_path / "caffeinate").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    with staying_awake():
        wait_until((tmp_path / "call").exists, "caffeinate to start")
        pid, *arguments = (tmp_path / "call").read_text().split()
        assert psutil.pid_exists(int(pid))
    assert arguments == ["-i", "-w", str(os.getpid())]
    assert not psutil.pid_exists(int(pid))


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux moves a process's start with the clock.")
def test_a_process_is_still_recognised_after_the_clock_is_set(monkeypatch):
    started_at, booted_at = process_start_time(psutil.Process()), psutil.boot_time()
    monkeypatch.setattr("psutil._pslinux.boot_time", lambda: booted_at + 180)
    assert find_process(os.getpid(), started_at)
    assert not find_process(os.getpid(), started_at + 60)
