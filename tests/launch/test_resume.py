"""Tests what `resume` changes for a worker that is still running."""

import signal

import pytest

from orchestrator.launch.resume import resume_run
from orchestrator.messages.errors import InputError
from orchestrator.runs.clock import Clock
from orchestrator.runs.journal import Journal, load_spec, load_state
from orchestrator.runs.lease import Lease
from orchestrator.runs.records import codec
from orchestrator.runs.records.layout import RunKeys
from orchestrator.storage.open import open_store
from tests.cli.script_run import ScriptRun
from tests.policy import cases
from tests.support import orch, wait_until

REPORT_A_STEP_THEN_WAIT = 'echo \'{"step": 1}\' >> "$ORCH_METRICS_FILE"; python job.py'


@pytest.mark.slow
def test_a_live_worker_takes_a_new_stall_limit(tmp_path):
    run = ScriptRun(tmp_path, tmp_path / "store")
    try:
        launching = run.start(*run.launch, "--set", f"command={REPORT_A_STEP_THEN_WAIT}")
        run.wait_at_gate()
        launching.send_signal(signal.SIGINT)
        launching.wait()
        run.start("resume", "job", "--set", "limits.stall_minutes=0.02")
        wait_until(lambda: run.status()["attempts"][0]["ended"], "the first attempt to end", timeout_s=100)
        store = open_store(run.store)
        # This message comes from the worker, which shows that the worker has the new limit.
        assert "No progress for 0.02 minutes" in load_state(store, "job").attempts[0].message
    finally:
        run.close()
        orch("cancel", "job", "--now")


def test_a_budget_is_not_lowered_under_what_a_live_machine_was_promised(tmp_path):
    store, now = open_store(str(tmp_path)), Clock().now()
    codec.write(store, RunKeys("run").spec, cases.spec(command="true").replace(created_at=now))
    event = cases.attempt(1, cases.SPOT)
    with Lease(store, "run", Clock()) as lease:
        # The machine's allowance of 20 hours is worth $20.
        machine = event.machine.replace(requested_at=now, billed_from=now, expires_at=now + 20 * 3600)
        Journal(lease).record(event.replace(machine=machine))
    with pytest.raises(InputError, match=r"with the old limits\.budget_usd"):
        resume_run(store, "run", ["limits.budget_usd=10"])
    assert resume_run(store, "run", ["limits.budget_usd=30"])[0].text == "Changed limits.budget_usd from unset to 30.0."
    assert load_spec(store, "run").budget_usd == 30
