"""Tests that a command which has machines to delete still cleans up after a closed terminal or a signal."""

import os
import pty
import signal
import subprocess
import sys

import pytest

_COMMAND = """
import pathlib, signal, sys, time
from orchestrator.cli import live, output

signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests may run under nohup.
try:
    with live.live_view():
        print("ready", flush=True)
        time.sleep(600)
except KeyboardInterrupt:
    signal.raise_signal(signal.SIGHUP)
    output.say("Stopping.")
    pathlib.Path(sys.argv[1]).touch()
"""


def test_a_command_goes_on_to_clean_up_though_its_terminal_is_gone(tmp_path):
    window, terminal = pty.openpty()
    argv = [sys.executable, "-c", _COMMAND, tmp_path / "cleaned"]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=terminal, env=os.environ | {"TERM": "dumb"}) as process:
        os.close(terminal)
        assert process.stdout.readline() == b"ready\n"
        os.close(window)
        process.send_signal(signal.SIGHUP)
    assert (tmp_path / "cleaned").exists()


@pytest.mark.parametrize("signals", [("SIGTERM", "SIGHUP"), ("SIGHUP", "SIGTERM")])
def test_the_second_signal_of_a_shutdown_does_not_abort_the_clean_up(tmp_path, signals):
    script = _COMMAND.replace("raise_signal(signal.SIGHUP)", f"raise_signal(signal.{signals[1]})")
    script = script.replace("time.sleep(600)", f"signal.raise_signal(signal.{signals[0]})")
    subprocess.run([sys.executable, "-c", script, tmp_path / "cleaned"], capture_output=True)
    assert (tmp_path / "cleaned").exists()


def test_a_bench_treats_sigterm_like_ctrl_c():
    script = (
        "import signal, orchestrator.experiments.bench.runner, orchestrator.cli.bench\n"
        "orchestrator.experiments.bench.runner.run_bench = lambda *_, **__: signal.raise_signal(signal.SIGTERM)\n"
        "orchestrator.cli.bench._run(None)"
    )
    assert b"The bench was stopped." in subprocess.run([sys.executable, "-c", script], capture_output=True).stderr
