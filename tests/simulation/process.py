"""One supervisor on a computer whose clock may be wrong, from its start until it finishes, yields or is killed."""

from orchestrator.providers.registry import Providers
from orchestrator.runs.journal import Journal, load_state
from orchestrator.runs.lease import AlreadySupervised, Lease
from orchestrator.runs.records.identity import RunDeleted
from orchestrator.storage.base import StoreError
from orchestrator.supervisor.loop import Supervisor
from tests.simulation.cloud import wrong_clock_s
from tests.simulation.store import MemoryStore, WorldClock
from tests.simulation.world import Killed

LEASE_S = 180


class Process:
    def __init__(self, scenario, own_box):
        self.scenario, self.own_box, rng = scenario, own_box, scenario.rng
        self.awake, self.dead, self.supervisor, self.run_uid = True, False, None, scenario.cloud.run_uid
        self.store = MemoryStore(scenario.bucket, self._before, lambda: rng.random() < 0.003, wrong_clock_s(rng))
        self.clock = WorldClock(self.store, scenario.world)
        self.clock.process = self
        self._puts_in_life = 0

    def _before(self):
        if self.dead:
            raise Killed
        if self.run_uid == self.scenario.cloud.run_uid:
            self._puts_in_life = self.store.puts
        if self.awake and self.scenario.mishaps:
            self.scenario.mishap(self)
        self.scenario.fail_in_outage()

    def tick(self):
        scenario = self.scenario
        try:
            if self.own_box and not self.own_box.exists:
                raise Killed
            if self.supervisor or self._start():
                self._watch_over_healthy_workers()
        except (Killed, AlreadySupervised, RunDeleted):
            self._exit()
            scenario.restart_at = max(scenario.restart_at, scenario.world.now())
        # One request may have been on its way when it fell asleep.
        assert self.run_uid == scenario.cloud.run_uid or self.store.puts <= self._puts_in_life + 2, (
            "wrote to another life"
        )

    def _start(self):
        scenario = self.scenario
        try:
            held = Lease(self.store, "run", self.clock, LEASE_S).__enter__()
            if held.run_uid is None:
                raise RunDeleted("run")
            spec, self.run_uid = scenario.spec, held.run_uid
            self.journal = Journal(held)
        except StoreError:
            return None
        own = self.own_box.name if self.own_box else None
        self.supervisor = Supervisor(
            spec, self.journal, Providers(scenario.cloud), submit=scenario.world.submit, own_machine=own
        )
        return self.supervisor

    def _watch_over_healthy_workers(self):
        scenario, active = self.scenario, self.journal.state.active
        box = scenario.cloud.boxes.get(active.machine) if active and active.heartbeat else None
        try:
            finished = self.supervisor.tick()
        except StoreError as error:
            raise AssertionError(f"gave up on a short outage: {error}") from error
        if self.run_uid != scenario.cloud.run_uid:
            return
        if box and box.exists and box.worker.healthy and not box.was_paused and not scenario.cloud.cancelled:
            goes_on = self.journal.state.under_way_on(active.machine)
            assert goes_on or self._has_expired(active), f"{active.id} was healthy, and was ended"
        self._check_cuts()
        if self.own_box and self.own_box.name in self.journal.state.offers:
            self.own_box.expires_at = self.journal.state.machine(self.own_box.name).expires_at
        if finished:
            left = [box.name for box in scenario.cloud.boxes.values() if box.exists and box.role == "worker"]
            assert not left, f"finished while {left} still existed"
            if not scenario.done:  # Or it slept through its last event, and its successor has finished since.
                scenario.done, scenario.state = True, self.journal.state
            self._exit()

    def _check_cuts(self):
        scenario = self.scenario
        if any(machine.cuts for machine in self.journal.state.live_machines) and not scenario.fragile:
            for machine in load_state(scenario.store, "run").live_machines:
                box = scenario.cloud.boxes.get(machine.name)
                held = box.expires_at if box and box.exists and box.worker else None
                assert (held or 0) <= machine.expires_at, f"{machine.name} holds more than the books say"

    def _has_expired(self, attempt):
        return self.journal.state.machine(attempt.machine).has_expired(self.clock.now())

    def _exit(self):
        self.awake, self.dead = False, True
        if self.own_box:
            self.own_box.idle_since = self.scenario.world.now() - self.scenario.cloud.timeouts.self_removal_s
