"""The sweep's loop over the real supervisor, with threads for machines so that a trial takes a moment."""

import json
import subprocess
import threading
import time

import pytest

from orchestrator.cleanup.delete import delete_sweep
from orchestrator.cli import sweep_view
from orchestrator.experiments.sweep.prepare import SweepRequest, with_requested_changes
from orchestrator.experiments.sweep.results import load_trials, unfinished_specs
from orchestrator.experiments.sweep.runner import cancel_sweep, run_sweep
from orchestrator.launch.create import create_run
from orchestrator.launch.options import LaunchOptions
from orchestrator.launch.prepare import LaunchPlan
from orchestrator.messages.errors import InputError
from orchestrator.providers.base import LaunchResult
from orchestrator.runs.journal import load_spec, load_state
from orchestrator.runs.records import codec
from orchestrator.runs.records.layout import RunKeys
from orchestrator.runs.records.machines import Presence, Timeouts
from orchestrator.runs.records.messages import Heartbeat, Outcome, WorkerControl
from orchestrator.runs.streams.metrics import MetricsWriter
from orchestrator.storage.open import open_store
from orchestrator.system.threads import in_background
from tests.experiments.sweep.priced_sweep import create_priced
from tests.policy.cases import SPOT, attempt
from tests.runs.test_journal import write_run
from tests.supervisor.test_damage import damage
from tests.supervisor.test_processes import ended, worker_of
from tests.support import ORCH, orch, orch_json, wait_until

GB = 10**9


class ThreadProvider:
    """A provider whose machines are threads, each of which reports its trial's LOSS variable as the loss.

    A trial with LOSS=fail fails, and one with a loss over 5 trains until it is told to stop.
    """

    timeouts = Timeouts(tick_s=0.02, heartbeat_s=0.02, probe_after_s=60, unconfirmed_s=0)

    def __init__(self):
        self.live, self.launched, self.most_at_once = set(), 0, 0

    def handle(self, name, offer):
        return {}

    def launch(self, machine, job):
        self.live.add(machine.name)
        self.launched, self.most_at_once = self.launched + 1, max(self.most_at_once, len(self.live))
        self.start(machine, job)
        return LaunchResult(time.time())

    def start(self, machine, job):
        threading.Thread(target=self._train, args=(machine, job), daemon=True).start()

    def probe(self, machine):
        return Presence.WORKING if machine.name in self.live else Presence.GONE

    def release(self, machine):
        self.live.discard(machine.name)
        return True

    def _train(self, machine, job):
        store, keys = open_store(job.store_url), RunKeys(job.spec.name).attempt(job.attempt)
        loss, now = job.spec.recipe.env["LOSS"], time.time()
        heartbeat = Heartbeat(count=1, at=now, started_at=now, training_since=now, step=1, uploaded_bytes=GB)
        outcome = Outcome(kind="error", message="ValueError: no")
        if loss != "fail":
            metrics = MetricsWriter(store, keys)
            metrics.add(1, now, {"eval_loss": float(loss)})
            metrics.flush()
            codec.write(store, keys.heartbeat, heartbeat)
            outcome = Outcome(kind="succeeded")
            if float(loss) > 5:
                wait_until(
                    lambda: machine.name not in self.live or codec.read(store, keys.control, WorkerControl).stop, "stop"
                )
                outcome = Outcome(kind="stopped", stop_reason="cancel")
        codec.write(store, keys.heartbeat, heartbeat.replace(count=2, outcome=outcome))


def sweep_of(folder, losses, **section):
    """Stores a sweep with one trial for each loss. A trial costs $1 in transfers, and almost nothing else."""
    (folder / "work").mkdir()
    path = folder / "work" / "job.yaml"
    section["parameters"] = {"env.LOSS": losses}
    path.write_text(json.dumps({"command": "true", "checkpoint": {"store": str(folder / "store")}, "sweep": section}))
    return create_priced(
        SweepRequest(path, options=LaunchOptions(provider="local")),
        usd_per_hour=0.01,
        upload_usd_per_gb=1.0,
        fixed_usd=1.0,
    )


def test_one_machine_serves_every_trial_past_a_failure_and_an_early_stop(tmp_path):
    store, sweep = sweep_of(tmp_path, [2, "fail", 1.5, 9, 1], parallel=1, budget_usd=20)
    cloud = ThreadProvider()
    run_sweep(store, sweep, provider=cloud)
    assert [(trial.values["env.LOSS"], trial.state) for trial in load_trials(store, "job")] == [
        ("1", "succeeded"),
        ("1.5", "succeeded"),
        ("2", "succeeded"),
        ("9", "stopped_early"),
        ("fail", "failed"),
    ]
    assert (cloud.launched, cloud.live) == (1, set())


def test_the_budget_ends_the_sweep_and_a_bigger_one_continues_it(tmp_path):
    store, sweep = sweep_of(tmp_path, [1, 2, 3, 4, 5], parallel=3, budget_usd=3.5, early_stop=False)
    cloud = ThreadProvider()
    run_sweep(store, sweep, provider=cloud)
    trials = load_trials(store, "job")
    assert [trial.state for trial in trials] == ["succeeded"] * 3 + ["not_started"] * 2
    assert 3 <= sum(trial.spent_usd for trial in trials) <= 3.5 and not cloud.live

    assert [spec.name for spec in unfinished_specs(store)] == ["job-trial-4", "job-trial-5"]

    # Deleting a trial neither frees its money nor runs it again.
    store.delete([entry.key for entry in store.list(RunKeys("job-trial-1").root)])
    path = tmp_path / "work" / "job.yaml"
    run_sweep(
        store,
        with_requested_changes(
            sweep, SweepRequest(path, ["sweep.budget_usd=4.5"], options=LaunchOptions(provider="local"))
        ),
        provider=cloud,
    )
    assert [trial.state for trial in load_trials(store, "job")] == ["succeeded"] * 3 + ["deleted", "not_started"]
    with pytest.raises(InputError, match="other settings"):
        with_requested_changes(sweep, SweepRequest(path, ["env.OTHER=1"], options=LaunchOptions(provider="local")))


@pytest.mark.slow
def test_deleting_a_sweep_gives_up_its_unstarted_trials_and_keeps_the_others(tmp_path):
    store, sweep = sweep_of(tmp_path, [1, 2, 3], parallel=1, budget_usd=2.5, early_stop=False)
    run_sweep(store, sweep, provider=ThreadProvider())
    delete = ["delete", "job", "--sweep", "--store", store.url]
    assert "--yes" in orch(*delete, code=2).stderr and unfinished_specs(store)
    assert orch_json(*delete, "--yes")["deleted_bytes"] > 0
    assert not unfinished_specs(store) and not load_trials(store, "job")
    assert load_state(store, "job-trial-2").state == "succeeded"
    orch("report", "job-trial-2", "--store", store.url, cwd=tmp_path)
    assert "no sweep named job" in orch(*delete, "--yes", code=2).stderr


def test_a_sweep_is_not_deleted_under_a_trial_that_runs(tmp_path):
    store, sweep = sweep_of(tmp_path, [1, 2], budget_usd=5)
    create_run(LaunchPlan(unfinished_specs(store)[0], store))
    with pytest.raises(InputError, match="job-trial-1 may still be running"):
        delete_sweep(store, sweep.name)
    assert len(load_trials(store, "job")) == 2


@pytest.mark.slow
def test_running_trials_hold_no_more_than_the_budget_and_cancel_ends_them_all(tmp_path, monkeypatch):
    store, sweep = sweep_of(tmp_path, [6, 7, 8, 9, 10], parallel=3, budget_usd=10, early_stop=False)
    cloud = ThreadProvider()
    running = in_background(lambda: run_sweep(store, sweep, provider=cloud))
    wait_until(lambda: len(cloud.live) == 3, "three machines")
    assert sum(load_spec(store, f"job-trial-{number}").budget_usd for number in (1, 2, 3)) <= 10
    monkeypatch.setattr("orchestrator.experiments.sweep.runner.current_user", lambda: "the-canceller")
    cancel_sweep(store, sweep)
    running.result(timeout=120)
    assert [(act.what, act.by) for act in load_state(store, "job-trial-1").acts] == [("cancelled", "the-canceller")]
    assert sorted(trial.state for trial in load_trials(store, "job")) == ["cancelled"] * 3 + ["not_started"] * 2
    assert (cloud.most_at_once, cloud.live) == (3, set())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("record", "how"), [("sweep.json", "empty"), ("sweep.json", "missing"), ("trials/*", "cut short")]
)
def test_cancel_stops_the_trials_of_a_sweep_whose_records_are_damaged(tmp_path, record, how):
    (tmp_path / "work").mkdir()
    sweep = {"parameters": {"env.A": [1, 2]}, "parallel": 1}
    recipe, store = tmp_path / "work/job.yaml", tmp_path / "store"
    recipe.write_text(json.dumps({"command": "sleep 600", "checkpoint": {"store": str(store)}, "sweep": sweep}))
    with subprocess.Popen([*ORCH, "sweep", recipe, "--provider", "local"], stderr=subprocess.DEVNULL) as sweeping:
        try:
            wait_until(lambda: list(store.glob("*/attempts/*/heartbeat.json")), "the first trial")
        finally:
            sweeping.kill()
    worker = worker_of(load_state(open_store(str(store)), "job-trial-1"))
    damage(store, [f"_sweeps/job/{record}"], how)
    assert orch_json("sweep", recipe, "--cancel")["stopped"] == ["job-trial-1"]
    assert ended(worker)


def test_cancel_names_the_promoted_run_that_it_leaves_running(tmp_path, monkeypatch):
    store, _ = sweep_of(tmp_path, [1, 2], budget_usd=5)
    request, warnings = SweepRequest(tmp_path / "work" / "job.yaml"), []
    monkeypatch.setattr(sweep_view.output, "warn", warnings.append)
    monkeypatch.setattr(sweep_view.live, "interrupt_on_hangup", lambda: None)
    sweep_view.cancel(request, as_json=True, yes=True)
    assert not warnings
    write_run(store, "job-best", [attempt(1, SPOT, None, gone=False)])
    sweep_view.cancel(request, as_json=True, yes=True)
    assert "`orch cancel job-best" in warnings[0]
