"""Real workers on this computer stand in for two spot machines, of which the first is given notice."""

import os
import time
from dataclasses import replace

import pytest

from orchestrator.launch.create import create_run
from orchestrator.launch.options import LaunchOptions
from orchestrator.launch.prepare import prepare_launch
from orchestrator.providers.local import LocalProvider
from orchestrator.recipe.load import load_recipe
from orchestrator.runs.billing import ledger
from orchestrator.runs.status import read_status
from orchestrator.runs.streams.logs import read_logs
from orchestrator.runs.streams.metrics import read_metrics
from orchestrator.supervisor.control import supervise
from orchestrator.system.threads import in_background
from tests.slow_training import slow_steps
from tests.support import wait_until
from tests.trainers.worker.fake_metadata import serving

pytestmark = pytest.mark.slow
STEPS, NOTICE_S, BUDGET_USD = 130, 600, 2.0


class FirstHasMetadata(LocalProvider):
    """A local provider whose first attempt reads preemption notices from the test's metadata server."""

    def __init__(self, url, monkeypatch):
        super().__init__()
        self.url, self.monkeypatch = url, monkeypatch

    def start(self, machine, job):
        with self.monkeypatch.context() as patch:
            if job.attempt.startswith("000001"):
                patch.setenv("ORCH_AWS_METADATA_URL", self.url)
            super().start(machine, job)


def create(recipe, name, zones=()):
    sets = [f"name={name}", f"train.steps={STEPS}", "train.batch_size=1", f"checkpoint.every_steps={STEPS}"]
    launch_plan = prepare_launch(load_recipe(recipe, sets), LaunchOptions(provider="local"))
    (free,) = launch_plan.spec.candidates
    rented = free.offer.replace(
        provider="aws", spot=True, usd_per_hour=1.0, capabilities=free.offer.capabilities.replace(billed=True)
    )
    candidates = tuple(
        free.replace(offer=rented.replace(zone=zone), work_hours=0.5, checkpoint_gb=0.001) for zone in zones
    )
    create_run(
        replace(launch_plan, spec=launch_plan.spec.replace(candidates=candidates, budget_usd=BUDGET_USD))
        if zones
        else launch_plan
    )
    return launch_plan.store


def test_under_notice_a_run_trains_on_and_hands_over_with_no_lost_step_and_identical_weights(
    tiny_recipe, tmp_path, monkeypatch
):
    slow_steps(tmp_path / "sitecustomize.py", {1: 3})
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(filter(None, [str(tmp_path), os.getenv("PYTHONPATH")])))
    store = create(tiny_recipe, "unbroken")
    create(tiny_recipe, "moved", zones=("a", "b"))
    with serving() as service:
        unbroken = in_background(supervise, store, "unbroken")
        moved = in_background(lambda: supervise(store, "moved", provider=FirstHasMetadata(service.url, monkeypatch)))
        wait_until(lambda: read_status(store, "moved").state.step >= 2, "two steps")
        service.gone_at, service.preempted = time.time() + NOTICE_S, True
        wait_until(lambda: read_status(store, "moved").state.standby, "the next machine")
        both = read_status(store, "moved")
        state, _ = moved.result(), unbroken.result()

    first, second = state.attempts
    assert (state.state, first.ended, first.heartbeat.outcome.stop_reason) == ("succeeded", "preempted", "notice")
    assert both.state.step < first.step == second.from_step < STEPS
    assert (
        second.started_at
        < second.heartbeat.ready_at
        < first.heartbeat.at
        < second.took_over_at
        < second.heartbeat.training_since
    )
    # The first machine had the whole budget, so it had to give some back.
    assert state.machine(first.machine).cuts == 1
    assert sum(m.expires_at - m.requested_at for m in both.state.machines) / 3600 < BUDGET_USD
    assert [(standby["attempt"], standby["ended"]) for standby in both.to_json()["spares"]] == [(2, None)]
    lasted_s = sum(machine.billed_until - machine.billed_from for machine in state.machines)
    usd_per_hour = 1 + 1.2 * (60 * 0.08 + 6.22) / 730 + 0.005  # This covers the machine, its disk and its address.
    assert ledger.bill(both.spec, state, time.time()).total_usd == pytest.approx(usd_per_hour * lasted_s / 3600)

    log = "".join(text for _, _, text in read_logs(store, "moved"))
    assert log.index("The latest checkpoint") < log.index("Stopping (notice)")
    assert read_metrics(store, "moved").loss.tolist() == read_metrics(store, "unbroken").loss.tolist()
    adapters = [
        store.get(entry.key)
        for run in ("moved", "unbroken")
        for entry in store.list(f"{run}/attempts/")
        if entry.key.endswith("/output/adapter_model.safetensors")
    ]
    assert len(adapters) == 2 and adapters[0] == adapters[1]
