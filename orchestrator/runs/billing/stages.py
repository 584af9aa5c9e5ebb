"""Computes where the time of a run's machines went: the stages of each start, and the share that was useful."""

from orchestrator.runs.billing.ledger import bill
from orchestrator.runs.records.spec import RunSpec
from orchestrator.runs.records.state import Attempt, RunState

PROVISIONING, INSTALLING, USER_SETUP, FIRST_STEP = "provisioning", "installing", "own_setup", "first_step"
# The stages are in the order in which they happen. Those given as plain strings are phases of the worker's heartbeat.
STAGES = (PROVISIONING, INSTALLING, "starting", USER_SETUP, "downloading", "scoring", "restoring", FIRST_STEP)
_RECORDED_TOGETHER_S = 10.0  # An attempt that starts this close to its machine's request did not reuse the machine.


def stages_of(attempt: Attempt) -> dict[str, float]:
    """Returns the seconds that each stage of an attempt's start took, or nothing if the attempt never trained.

    All the time that the machine did not measure itself counts as provisioning.
    """
    heartbeat = attempt.heartbeat
    if not (heartbeat and heartbeat.stages) or attempt.setup_s is None:
        return {}
    measured = dict(heartbeat.stages)
    if attempt.waited_s:  # A standby waits for its promotion in the restoring stage.
        measured["restoring"] = max(0.0, measured.get("restoring", 0.0) - attempt.waited_s)
    on_machine_s = sum(seconds for name, seconds in measured.items() if name != FIRST_STEP)
    measured[PROVISIONING] = max(0.0, attempt.setup_s - on_machine_s)
    return {name: measured[name] for name in STAGES if name in measured}


def boot_s(state: RunState, attempt: Attempt) -> float | None:
    """Returns the part of a start that does not grow with the model, or None if the attempt reused a machine."""
    rented_at = next((machine.requested_at for machine in state.machines if machine.name == attempt.machine), None)
    stages = stages_of(attempt)
    if INSTALLING not in stages or rented_at is None or abs(attempt.started_at - rented_at) > _RECORDED_TOGETHER_S:
        return None
    return stages[PROVISIONING] + stages[INSTALLING] + stages.get("starting", 0.0)


def goodput(spec: RunSpec, state: RunState, now: float) -> float | None:
    """Returns the share of the workers' machine time that went into steps that were kept."""
    # With every machine priced at a dollar an hour, the bill's amounts are hours.
    rates = {"usd_per_hour": 1.0, "disk_usd_per_hour": 0.0, "address_usd_per_hour": 0.0}
    machines = tuple(
        machine.replace(offer=machine.offer.replace(**rates), price_spans=()) for machine in state.machines
    )
    bill_in_hours = bill(spec, state.replace(machines=machines), now)
    total_hours = bill_in_hours.setup_usd + bill_in_hours.useful_usd + bill_in_hours.redone_usd
    return bill_in_hours.useful_usd / total_hours if total_hours else None
