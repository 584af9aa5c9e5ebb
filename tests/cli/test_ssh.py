"""Tests `orch ssh` and `--keep-failed` with a machine on this computer."""

import json
import os
import pty
import subprocess
import sys

import pytest

from tests.cli.script_run import ScriptRun
from tests.support import ORCH, orch, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the job is found through /proc")


@pytest.fixture
def run(tmp_path):
    script = ScriptRun(tmp_path, tmp_path / "store")
    yield script
    orch("cancel", "job", "--store", script.store, "--now")
    script.close()


def ssh(run, *command, **options):
    return orch("ssh", "job", "--store", run.store, "--", *command, **options)


def test_a_command_runs_in_the_jobs_folder_and_environment(run):
    run.start(*run.launch)
    run.wait_at_gate()
    show = "import json, os, sys; print(json.dumps([os.listdir(), dict(os.environ), sys.argv[1:]]))"
    files, env, arguments = json.loads(
        ssh(run, "python", "-c", show, "a b", "$HOME", "--json", env={"MINE": "1"}).stdout
    )
    assert sorted(files) == ["job.py", "job.yaml"] and arguments == ["a b", "$HOME", "--json"]
    assert (env["GATE"], env["ORCH_RUN"]) == (str(run.gate), "job")
    assert not {"MINE", "ORCH_LINK"} & env.keys()
    assert ssh(run, "ls $ORCH_CHECKPOINT_DIR | tail -1; exit 5", code=5).stdout == "checkpoint-2\n"
    assert "1 node(s)" in orch("ssh", "job", "--store", run.store, "--node", "1", code=2).stderr

    keyboard, terminal = pty.openpty()
    shell = subprocess.Popen(
        [*ORCH, "ssh", "job", "--store", run.store], stdin=terminal, stdout=terminal, stderr=terminal
    )
    os.write(keyboard, b"HISTFILE=; exit $((${#ORCH_RUN} + 40))\n")
    assert shell.wait(120) == 43 and b"(job) " in os.read(keyboard, 10_000)


def test_a_failed_machine_is_kept_until_it_is_cancelled(run):
    run.gate.touch()
    launch = run.start(*run.launch, "--set", "env.FAIL=1", "--keep-failed", "10")
    assert any("The machine is kept until" in line for line in launch.stderr)
    assert "orch ssh job" in orch("status", "job", "--store", run.store).stdout
    assert "the user's own mistake" in ssh(run, "python job.py", code=1).stderr
    assert "failed" in orch("cancel", "job", "--store", run.store).stdout
    assert launch.wait(120) == 1
    assert "--keep-failed 15" in ssh(run, "true", code=1).stderr

    # A kept machine that nobody cancels is released when its time is up.
    resumed = run.start("resume", "job", "--store", run.store, "--keep-failed", "0.1")
    assert resumed.wait(120) == 1 and "The machine is kept until" in resumed.stderr.read()
    wait_until(lambda: run.status()["state"] == "failed", "the end")
    assert "up to 60 minutes" in orch(*run.launch, "--keep-failed", "600", code=2).stderr
