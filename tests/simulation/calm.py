"""A scenario with no random faults, in which a test makes chosen things go wrong."""

from orchestrator.runs.records.identity import write_spec
from tests.simulation.cloud import FAULTS
from tests.simulation.scenario import Scenario, make_spec

ROOMY_USD = 25


class CalmScenario(Scenario):
    """A run at fixed prices. `change_spec` returns the run's spec, given the usual one."""

    def __init__(self, budget_usd=ROOMY_USD, work_hours=0.5, change_spec=lambda spec: spec, **compute):
        self.budget_usd, self._work_hours, self._change_spec = budget_usd, work_hours, change_spec
        self._compute = {"market": "auto", "spot_max_hours": 12} | compute
        super().__init__(seed=1)
        self.budget_size = "roomy" if budget_usd == ROOMY_USD else "tight"
        self.cancel_at, self.damageable, self.may_delete = None, None, False
        self.interruptions_left = 1  # This is never used up, so `maybe_interrupt` is called before every request.
        self.market.with_fixed_prices()
        cloud = self.cloud
        cloud.fault_counts = {fault: limit for fault, (_, limit) in FAULTS.items()}
        cloud.mean_spot_lifetime_s, cloud.spot_refusal_chance, cloud.provider_errors = 1e12, 0, {}
        cloud.max_micro_batch, cloud.slowness = {24: 8, 80: 8}, 1
        cloud.error_step, cloud.crashes, cloud.slow_boots = None, False, False
        for windows in (self.outage, cloud.deletes_fail, cloud.status_fails, cloud.no_capacity):
            windows.spans.clear()

    def maybe_interrupt(self, process):
        """Does nothing, unless a subclass or a test replaces it."""

    def kill_supervisors(self, away_s=10):
        """Kills every supervisor. The next one starts after `away_s`."""
        self.restart_at = self.world.now() + away_s
        for process in self.supervisors:
            process.awake, process.dead = False, True

    def _launch(self):
        spec = make_spec(self.rng, tight=False)
        spec = spec.replace(
            recipe=spec.recipe.changed("compute", **self._compute),
            candidates=tuple(candidate.replace(work_hours=self._work_hours) for candidate in spec.candidates),
            budget_usd=self.budget_usd,
            deadline_at=None,
        )
        self.spec, self.unguarded_usd = self._change_spec(spec), 0.0
        write_spec(self.store, self.spec)

    def _detach(self):
        return None
