"""Tests when SkyPilot's set-up waits for a starting job, and that it never waits on a machine without a watchdog."""

import os
import subprocess

import pytest

from orchestrator.providers.packages import MACHINE_FILES
from orchestrator.providers.skypilot import cluster_edits, task
from orchestrator.providers.skypilot.bundle import STATE_FOLDER
from trainers.session.link import FileLink, Report

# The script's clock is bash's SECONDS. This `sleep` advances it at once, and first lets the test act.
FAKE_SLEEP = 'sleep() { echo waiting; read -r seconds; ((SECONDS += seconds)); }; source "$0" "$@"'


class StartingMachine:
    """A machine with two cores, whose watchdog has passed its self-check and whose job has yet to train."""

    def __init__(self, home):
        self.home, self.state = home, home / STATE_FOLDER
        self.link = FileLink(self.state / "scratch/one/link")
        self.link.folder.mkdir(parents=True)
        (self.state / "pid").write_text(f"{os.getpid()}\n")
        (self.state / "proof").write_text("ok\n")
        self.set_cores(2)

    def set_cores(self, count):
        """Installs an `nproc` that, like the real one, obeys OMP_NUM_THREADS."""
        (self.home / "nproc").write_text(f'#!/bin/sh\necho "${{OMP_NUM_THREADS:-{count}}}"\n')
        (self.home / "nproc").chmod(0o755)

    def start_script(self):
        """Starts the script in SkyPilot's environment, and returns whether it waits."""
        env = {"PATH": f"{self.home}:{os.environ['PATH']}", "OMP_NUM_THREADS": "1"}
        command = ["bash", "-c", FAKE_SLEEP, MACHINE_FILES / "delay_ray.sh", self.state]
        self._script = subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        return self._is_waiting()

    def waits_after(self, seconds):
        print(seconds, file=self._script.stdin, flush=True)
        return self._is_waiting()

    def _is_waiting(self):
        if self._script.stdout.readline():
            return True
        self._script.communicate()
        assert self._script.returncode == 0
        return False


@pytest.fixture
def starting(home):
    return StartingMachine(home)


@pytest.mark.parametrize("report", [Report(begun=True), Report(step=1, at=1.0)], ids=["any rank", "generation"])
def test_ray_waits_until_the_job_trains(starting, report):
    assert starting.start_script()
    for early in (Report(pid=7), Report(status={"step": 10}), Report(warning='{"step": 1}')):
        starting.link.send(early)
    assert starting.waits_after(1)
    starting.link.send(report)
    assert not starting.waits_after(1)


def test_a_job_that_never_trains_delays_autodown_by_two_minutes(starting):
    assert starting.start_script()
    assert starting.waits_after(60)
    assert not starting.waits_after(60)


def test_ray_starts_once_the_job_has_ended(starting):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as job:
        (starting.state / "pid").write_text(f"{job.pid}\n")
        assert starting.start_script()
    assert not starting.waits_after(1)


def test_autodown_is_not_delayed_on_a_machine_that_cannot_delete_itself(starting):
    (starting.state / "proof").write_text("With the key or role that it has, aws lists no machine named m.\n")
    assert not starting.start_script()


def test_autodown_waits_only_seconds_for_a_watchdog_that_says_nothing(starting):
    (starting.state / "proof").unlink()
    assert starting.start_script()
    assert not starting.waits_after(10)


def test_autodown_is_not_delayed_where_there_are_cores_for_both(starting):
    starting.set_cores(8)
    assert not starting.start_script()


def test_only_a_workers_machine_runs_the_script_and_its_absence_fails_nothing(home, machine, make_job):
    def setup_commands(job):
        config = {"available_node_types": {}, "setup_commands": ["install SkyPilot"]}
        return cluster_edits.apply(config, task.edits_for(machine, job, {}))["setup_commands"]

    assert setup_commands(make_job(attempt=None)) == ["install SkyPilot"]
    skypilots, ours = setup_commands(make_job())
    assert skypilots == "install SkyPilot"
    assert subprocess.run(["bash", "-c", ours], capture_output=True).returncode == 0

    (script := home / STATE_FOLDER / "machine/delay_ray.sh").parent.mkdir(parents=True)
    script.write_text('echo "$@"')
    assert subprocess.check_output(["bash", "-c", ours], text=True) == f"{home / STATE_FOLDER}\n"
