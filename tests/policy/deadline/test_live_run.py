"""Real training under the real supervisor, on a market that loses its spot capacity."""

import time

import pytest

from orchestrator.launch.create import create_run
from orchestrator.launch.options import LaunchOptions
from orchestrator.launch.prepare import LaunchPlan, prepare_launch
from orchestrator.providers.base import LaunchError, LaunchResult
from orchestrator.providers.local import LocalProvider
from orchestrator.providers.registry import Providers
from orchestrator.recipe.load import load_recipe
from orchestrator.runs.clock import Clock
from orchestrator.runs.journal import Journal, read_events
from orchestrator.runs.lease import Lease
from orchestrator.runs.records.layout import RunKeys
from orchestrator.supervisor.loop import Supervisor
from tests.support import orch_json

WORK_H, SETUP_H, DEADLINE_H = 3.0, 0.2, 6


class SkippingClock(Clock):
    """Keeps real time while a machine exists. While none does, each sleep skips three minutes at once."""

    def __init__(self):
        self.skipped_s, self.journal = 0.0, None

    def now(self):
        return time.time() + self.skipped_s

    def sleep(self, seconds):
        if self.journal.state.live_machines:
            time.sleep(seconds)
        else:
            self.skipped_s += 180


class OneSpotMachine(LocalProvider):
    """A provider that has spot capacity only for its first launch."""

    def __init__(self, clock):
        super().__init__()
        self.clock, self.spot_left = clock, True

    def launch(self, machine, job):
        if machine.offer.spot and not self.spot_left:
            raise LaunchError("capacity", "None left.")
        self.spot_left = False
        self.start(machine, job)
        return LaunchResult(self.clock.now())


def weights(store, run, attempt):
    entries = store.list(RunKeys(run).attempt(attempt).output)
    (key,) = (entry.key for entry in entries if entry.key.endswith(".safetensors"))
    return store.get(key)


@pytest.mark.slow
def test_a_run_goes_from_spot_to_on_demand_in_time_and_ends_with_the_unbroken_weights(tiny_recipe):
    recipe = load_recipe(tiny_recipe, ["compute.market=deadline", f"limits.deadline={DEADLINE_H}h"])
    launch_plan = prepare_launch(recipe, LaunchOptions(provider="local", preempt_at=[7]))
    store, (free,) = launch_plan.store, launch_plan.spec.candidates
    candidates = [
        free.replace(offer=free.offer.replace(spot=spot, usd_per_hour=price), work_hours=WORK_H, setup_hours=SETUP_H)
        for spot, price in ((True, 1.0), (False, 3.0))
    ]
    spec = create_run(
        LaunchPlan(launch_plan.spec.replace(candidates=tuple(candidates), budget_usd=50.0), store, launch_plan.prepared)
    )
    clock = SkippingClock()
    with Lease(store, "tiny", clock) as lease:
        clock.journal = Journal(lease)
        state = Supervisor(spec, clock.journal, Providers(OneSpotMachine(clock))).run()

    spot, on_demand = state.attempts
    assert (spot.candidate.offer.spot, spot.step, spot.ended) == (True, 7, "preempted")
    assert (on_demand.candidate.offer.spot, on_demand.from_step, on_demand.ended) == (False, 4, "succeeded")
    assert any("Waiting for cheaper spot" in event.text for event in read_events(store, "tiny"))
    # The on-demand attempt began early enough even if the remaining steps had taken as long as planned.
    assert on_demand.started_at + (SETUP_H + WORK_H * 8 / 12) * 3600 < spec.deadline_at

    orch_json("launch", tiny_recipe, "--provider", "local", "--name", "unbroken")
    (unbroken,) = store.folders(RunKeys("unbroken").attempts)
    assert weights(store, "tiny", on_demand.id) == weights(store, "unbroken", unbroken)
