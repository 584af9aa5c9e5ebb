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


class SupervisorProcess:
    """Runs the real supervisor tick by tick, and checks each tick against what the simulated cloud knows.

    `own_instance` is the rented machine of a detached supervisor, or None if the supervisor is on a laptop.
    """

    def __init__(self, scenario, own_instance):
        self.scenario, self.own_instance, rng = scenario, own_instance, scenario.rng
        self.awake, self.dead, self.supervisor, self.run_uid = True, False, None, scenario.cloud.run_uid
        self.store = MemoryStore(
            scenario.bucket, self._before_request, lambda: rng.random() < 0.003, wrong_clock_s(rng)
        )
        self.clock = WorldClock(self.store, scenario.world)
        self.clock.process = self
        self.clock.sleep = scenario.sleep  # A run has no supervisor while this process waits for the lease.
        self._puts_before_deletion = 0

    def _before_request(self):
        if self.dead:
            raise Killed
        if self.run_uid == self.scenario.cloud.run_uid:
            self._puts_before_deletion = self.store.puts
        if self.awake and self.scenario.interruptions_left:
            self.scenario.maybe_interrupt(self)
        self.scenario.fail_in_outage()

    def tick(self):
        scenario = self.scenario
        try:
            if self.own_instance and not self.own_instance.exists:
                raise Killed
            if self.supervisor or self._start():
                self._tick_and_check()
        except (Killed, AlreadySupervised, RunDeleted) as error:
            scenario.supervisor_exits.append(error)
            self._exit()
            scenario.restart_at = max(scenario.restart_at, scenario.world.now())
        # A write may have been on its way when the supervisor fell asleep, and that write cannot be stopped.
        assert self.run_uid == scenario.cloud.run_uid or self.store.puts <= self._puts_before_deletion + 2, (
            "wrote to a later run of the same name"
        )

    def _start(self):
        scenario = self.scenario
        try:
            lease = Lease(self.store, "run", self.clock, LEASE_S).__enter__()
            if lease.run_uid is None:
                raise RunDeleted("run")
            spec, self.run_uid = scenario.spec, lease.run_uid
            self.journal = Journal(lease)
        except StoreError:
            return None
        own_machine = self.own_instance.name if self.own_instance else None
        self.supervisor = Supervisor(
            spec, self.journal, Providers(scenario.cloud), submit=scenario.world.submit, own_machine=own_machine
        )
        return self.supervisor

    def _tick_and_check(self):
        scenario, active = self.scenario, self.journal.state.active
        instance = scenario.cloud.instances.get(active.machine) if active and active.heartbeat else None
        try:
            finished = self.supervisor.tick()
        except StoreError as error:
            raise AssertionError(f"gave up on a short outage: {error}") from error
        if self.run_uid != scenario.cloud.run_uid:
            return
        if (
            instance
            and instance.exists
            and instance.worker.healthy
            and not instance.was_paused
            and not scenario.cloud.cancelled
        ):
            goes_on = self.journal.state.under_way_on(active.machine)
            assert goes_on or self._has_expired(active), f"{active.id} was healthy, and was ended"
        self._check_cuts()
        if self.own_instance and self.own_instance.name in self.journal.state.offers:
            self.own_instance.expires_at = self.journal.state.machine(self.own_instance.name).expires_at
        if finished:
            left = [
                instance.name
                for instance in scenario.cloud.instances.values()
                if instance.exists and instance.role == "worker"
            ]
            assert not left, f"finished while {left} still existed"
            # A successor may have finished the run while this supervisor slept through its own last event.
            if not scenario.done:
                scenario.done, scenario.state = True, self.journal.state
            self._exit()

    def _check_cuts(self):
        """Checks that no machine holds a longer allowance than the journal records."""
        scenario = self.scenario
        if any(machine.cuts for machine in self.journal.state.live_machines) and not scenario.damageable:
            for machine in load_state(scenario.store, "run").live_machines:
                instance = scenario.cloud.instances.get(machine.name)
                expires_at = instance.expires_at if instance and instance.exists and instance.worker else None
                assert (expires_at or 0) <= machine.expires_at, f"{machine.name} holds more than the journal says"

    def _has_expired(self, attempt):
        return self.journal.state.machine(attempt.machine).has_expired(self.clock.now())

    def _exit(self):
        self.awake, self.dead = False, True
        if self.own_instance:
            self.own_instance.idle_since = self.scenario.world.now() - self.scenario.cloud.timeouts.self_removal_s
