"""Starts that are slow, that the budget cannot pay for, or that only lead to the same crash."""

import subprocess
import time

import pytest

from orchestrator.policy import choice
from orchestrator.providers.base import LaunchError
from orchestrator.providers.local import LocalProvider
from orchestrator.supervisor.control import supervise, supervise_or_detach
from tests.supervisor.priced_run import create_priced
from tests.support import orch, orch_json

pytestmark = pytest.mark.slow
CRASH = """
import os, pathlib, time, zipfile
with zipfile.ZipFile(pathlib.Path(os.environ["ORCH_CHECKPOINT_DIR"], "last.ckpt"), "w") as save:
    save.writestr("at", str(time.time()))
time.sleep(1)
os.kill(os.getpid(), 11)
"""


class NeverBootingProvider(LocalProvider):
    """A provider whose machines exist for a minute without ever starting their job."""

    def __init__(self):
        super().__init__()
        self.machines = {}

    def launch(self, machine, job):
        self.machines[machine.name] = process = subprocess.Popen(["sleep", "60"])
        job.on_created(created_at := job.clock.now(), None)
        raise LaunchError("aborted" if process.wait() else "setup", "It did not start.", billed_from=created_at)

    def release(self, machine):
        self.machines[machine.name].kill()
        return self.machines[machine.name].wait() < 0


def test_a_machine_that_boots_for_longer_than_its_allowance_is_deleted(run, monkeypatch):
    monkeypatch.setattr(choice, "_MIN_ALLOWANCE_S", 1)
    store, provider = create_priced(run, seconds=6), NeverBootingProvider()
    state = supervise(store, "job", provider=provider)
    assert (state.state, [attempt.ended for attempt in state.attempts]) == ("over_budget", ["over_budget"])
    assert [process.returncode for process in provider.machines.values()] == [-9]
    assert state.machines[0].expires_at < state.machines[0].requested_at + 6
    assert state.machines[0].created_at == state.machines[0].billed_from <= time.time()


@pytest.mark.parametrize("detach", [False, True])
def test_a_budget_that_cannot_pay_for_a_start_rents_nothing(run, detach):
    store = create_priced(run, seconds=400, start_s=300)

    status = supervise_or_detach(store, "job", detach=detach)
    assert (status.state.state, status.state.machines) == ("over_budget", ())
    assert "a start is worth making only with 6 min" in status.state.message


def test_a_script_that_rewrites_one_save_and_crashes_gets_three_tries(run):
    (run.recipe.parent / "job.py").write_text(CRASH)
    status = orch_json(*run.launch, code=1)
    assert (status["state"], [attempt["ended"] for attempt in status["attempts"]]) == ("failed", ["crashed"] * 3)
    assert status["checkpoint_step"] == 3
    assert "SIGSEGV" in status["message"]
    assert "preempted" not in orch("logs", "job").stdout
