"""Where the time of a run's machines went: the stages of each start, and the share that was useful. Pure."""

from orchestrator.runs.billing.ledger import bill
from orchestrator.runs.records.spec import RunSpec
from orchestrator.runs.records.state import Attempt, RunState

PROVISIONING, INSTALLING, OWN_SETUP, FIRST_STEP = "provisioning", "installing", "own_setup", "first_step"
# In their order. The others are a worker's phases.
STAGES = (PROVISIONING, INSTALLING, "starting", OWN_SETUP, "downloading", "scoring", "restoring", FIRST_STEP)
_RECORDED_TOGETHER_S = 10.0


def stages_of(attempt: Attempt) -> dict[str, float]:
    """Seconds, or nothing if it never trained. What came before the machine's own account is provisioning."""
    heartbeat = attempt.heartbeat
    if not (heartbeat and heartbeat.stages) or attempt.setup_s is None:
        return {}
    measured = dict(heartbeat.stages)
    if attempt.waited_s:  # That is where a spare waits for its turn.
        measured["restoring"] = max(0.0, measured.get("restoring", 0.0) - attempt.waited_s)
    on_machine_s = sum(seconds for name, seconds in measured.items() if name != FIRST_STEP)
    measured[PROVISIONING] = max(0.0, attempt.setup_s - on_machine_s)
    return {name: measured[name] for name in STAGES if name in measured}


def boot_s(state: RunState, attempt: Attempt) -> float | None:
    """The part of a start that does not grow with the model. None unless its machine was rented for this attempt."""
    rented_at = next((machine.requested_at for machine in state.machines if machine.name == attempt.machine), None)
    stages = stages_of(attempt)
    if INSTALLING not in stages or rented_at is None or abs(attempt.started_at - rented_at) > _RECORDED_TOGETHER_S:
        return None
    return stages[PROVISIONING] + stages[INSTALLING] + stages.get("starting", 0.0)


def goodput(spec: RunSpec, state: RunState, now: float) -> float | None:
    """The workers' time in steps that were kept, over all their time."""
    # At a dollar an hour, a bill is in hours.
    rates = {"usd_per_hour": 1.0, "disk_usd_per_hour": 0.0, "address_usd_per_hour": 0.0}
    machines = tuple(
        machine.replace(offer=machine.offer.replace(**rates), price_spans=()) for machine in state.machines
    )
    hours = bill(spec, state.replace(machines=machines), now)
    paid = hours.setup_usd + hours.useful_usd + hours.redone_usd
    return hours.useful_usd / paid if paid else None
