"""Computes allowances: how long each machine may exist, so that the budget holds even with no supervisor running.

An allowance assumes the highest price that the machine can reach, and grows as readings show a lower one. A machine's
allowance is reserved from before its launch until its deletion is confirmed. It shrinks (a "cut") only once its worker
has confirmed that the watchdog has the earlier end.
"""

from orchestrator.policy.actions import SetAllowance
from orchestrator.policy.observation import Observation
from orchestrator.runs.billing import ledger
from orchestrator.runs.records.machines import PRICE_MARGIN, Machine
from orchestrator.runs.records.messages import Heartbeat
from orchestrator.runs.records.offers import Candidate, Offer
from orchestrator.runs.records.state import Attempt, RunState

TEARDOWN_HOURS = 0.25  # This much is reserved for each machine, in case its deletion is slow or fails at first.
TEARDOWN_MAX_SHARE = 0.1  # That reserve is at most this share of the budget.
_SUPERVISOR_HOURS = 1.0  # A detached supervisor extends its own machine's allowance this far ahead.
SLOWEST_START_S = 4500.0  # A launch may take an hour, and an allowance cannot be extended until the worker runs.
_EXPORT_SHARE = 0.7  # An export is at most this share of a checkpoint, which it is with 8-bit AdamW.
_OVERRUN = 1.5  # An allowance covers a job that is this much slower than expected, if the budget does.


def _teardown_usd(usd_per_hour: float, budget_usd: float) -> float:
    return min(usd_per_hour * TEARDOWN_HOURS, budget_usd * TEARDOWN_MAX_SHARE)


def max_usd_per_hour(offer: Offer, machine: Machine | None) -> float:
    """Returns the highest possible price: a spot price may rise, and a new machine may cost more than is listed."""
    if machine:
        return machine.max_usd_per_hour + machine.offer.extras_usd_per_hour
    return (offer.max_usd_per_hour or offer.usd_per_hour * PRICE_MARGIN) + offer.extras_usd_per_hour


def unspent_usd(observation: Observation) -> float:
    """Returns the budget minus what is spent, and minus what is held back for costs that nobody observed."""
    budget_usd = observation.spec.budget_usd
    if budget_usd is None:
        return float("inf")
    state, now = observation.state, observation.now
    return (
        budget_usd
        - ledger.spent_usd(observation.spec, state, now)
        - lifetime_holdback_usd(state)
        - price_holdback_usd(state, now)
    )


def price_holdback_usd(state: RunState, now: float) -> float:
    """Returns what is held back because prices may have been higher than recorded while nobody read them."""
    return sum(ledger.price_uncertainty_usd(machine, now) for machine in state.machines)


def lifetime_holdback_usd(state: RunState) -> float:
    """Returns what is held back for machines that may have existed longer than recorded, as in a store outage."""
    return sum(_unobserved_hours(machine) * max_usd_per_hour(machine.offer, machine) for machine in state.machines)


def _unobserved_hours(machine: Machine) -> float:
    if machine.gone_by is None:
        return 0.0
    if machine.billed_from is not None:
        return max(0.0, machine.gone_by - (machine.billed_until or machine.gone_by)) / 3600
    # Nobody ever saw the machine. It may still have run, cut off from the store or with its heartbeat lost since.
    return 0.0 if machine.may_exist else (machine.gone_by - machine.requested_at) / 3600


def _unreserved_usd(observation: Observation, budget_usd: float, excluded: Machine | None) -> float:
    """Returns what is neither spent nor reserved for a machine other than `excluded`."""
    state, now = observation.state, observation.now
    free_usd = unspent_usd(observation)
    for machine in state.live_machines:
        # The worker pays for its transfers out of its allowance, by stopping sooner.
        paid_usd = ledger.transfer_usd(attempt) if (attempt := state.under_way_on(machine.name)) else 0.0
        if excluded and machine.name == excluded.name:
            free_usd += paid_usd
        elif machine.may_exist:
            rate = max_usd_per_hour(machine.offer, machine)
            used_until = machine.allowance_time(now)
            reserved_usd = ((machine.expires_at or used_until) - used_until) / 3600 * rate
            free_usd -= max(0.0, reserved_usd - paid_usd) + _teardown_usd(rate, budget_usd)
    return free_usd


def is_overdrawn(observation: Observation) -> bool:
    """Returns whether more than the budget is spent or reserved, which can happen after the budget is lowered."""
    budget_usd = observation.spec.budget_usd
    return budget_usd is not None and _unreserved_usd(observation, budget_usd, None) < 0


def worker_allowance_s(
    observation: Observation, candidate: Candidate, step: int, machine: Machine | None = None
) -> float | None:
    """Returns how long from now a worker's machine may exist, or None if there is no limit.

    Part of a large budget stays unreserved, so that a replacement can be launched at once.
    """
    spec, rate = observation.spec, max_usd_per_hour(candidate.offer, machine)
    if spec.budget_usd is None or not candidate.offer.capabilities.billed:
        return None
    pool_usd = _unreserved_usd(observation, spec.budget_usd, machine) - ending_usd(candidate, machine, spec.budget_usd)
    pool_hours = max(0.0, pool_usd) / (rate + _overhead_usd_per_hour(observation))
    needed_hours = _OVERRUN * candidate.total_usd(observation.remaining(step)) / candidate.offer.total_usd_per_hour
    needed_hours += SLOWEST_START_S / 3600
    return 3600 * max(min(pool_hours, needed_hours), pool_hours / 2)


def overlap_allowance_s(observation: Observation, machine: Machine, candidate: Candidate) -> float:
    """Returns for how long the budget could pay for both a working machine and a new one."""
    budget_usd = observation.spec.budget_usd or 0.0
    old_rate, new_rate = max_usd_per_hour(machine.offer, machine), max_usd_per_hour(candidate.offer, None)
    pool_usd = _unreserved_usd(observation, budget_usd, machine) - _teardown_usd(old_rate, budget_usd)
    attempt = observation.state.under_way_on(machine.name)
    pool_usd -= ending_usd(candidate, None, budget_usd) + (ledger.transfer_usd(attempt) if attempt else 0.0)
    return 3600 * max(0.0, pool_usd) / (old_rate + new_rate + _overhead_usd_per_hour(observation))


def funded_s(observation: Observation, attempt: Attempt) -> float:
    """Returns for how long the budget would pay for an attempt at today's price, if it were the run's only one."""
    state, candidate, budget_usd = observation.state, attempt.candidate, observation.spec.budget_usd or 0.0
    machine = state.machine(attempt.machine)
    usd = unspent_usd(observation) - ending_usd(candidate, machine, budget_usd)
    usd -= candidate.transfer_usd(up_gb=_EXPORT_SHARE * candidate.checkpoint_gb)
    for supervisor in (other for other in state.live_machines if other.role == "supervisor"):
        rate = max_usd_per_hour(supervisor.offer, supervisor)
        usd -= min(_SUPERVISOR_HOURS * rate, budget_usd / 4) + _teardown_usd(rate, budget_usd)
    # The plan's overhead has the egress of saves, and the run's own has the supervisor. Both have the storage.
    overhead = candidate.overhead_usd_per_hour + _overhead_usd_per_hour(observation)
    return 3600 * max(0.0, usd) / (machine.offer.total_usd_per_hour + overhead)


def ending_usd(candidate: Candidate, machine: Machine | None, budget_usd: float) -> float:
    """Returns the cost of ending an attempt: its last save, and its machine's teardown."""
    teardown_usd = _teardown_usd(max_usd_per_hour(candidate.offer, machine), budget_usd)
    return teardown_usd + candidate.transfer_usd(up_gb=candidate.checkpoint_gb)


def _overhead_usd_per_hour(observation: Observation) -> float:
    """Returns what the run costs beside its workers' machines: storage, requests and a detached supervisor.

    The supervisor's machine counts because its own allowance reserves an hour at most.
    """
    spec, state = observation.spec, observation.state
    supervisor_rate = sum(
        machine.offer.total_usd_per_hour for machine in state.live_machines if machine.role == "supervisor"
    )
    return supervisor_rate + ledger.storage_usd_per_hour(spec, state) + spec.requests_usd_per_hour


def supervisor_allowance_s(observation: Observation, offer: Offer, machine: Machine | None = None) -> float | None:
    """Returns how long from now a detached supervisor's machine may exist, or None if there is no limit."""
    budget_usd, usd_per_hour = observation.spec.budget_usd, max_usd_per_hour(offer, machine)
    if budget_usd is None:
        return None
    pool_usd = _unreserved_usd(observation, budget_usd, machine) - _teardown_usd(usd_per_hour, budget_usd)
    return 3600 * max(0.0, min(_SUPERVISOR_HOURS, min(pool_usd, budget_usd / 4) / usd_per_hour))


def extension(observation: Observation, machine: Machine, allowance_s: float | None) -> SetAllowance | None:
    """Returns an extension to `allowance_s` from now, if that gains at least a tenth and so is worth an event."""
    if allowance_s is None or machine.expires_at is None or machine.cut_to:
        return None
    gain_s = allowance_s - max(0.0, machine.expires_at - observation.now)
    is_worthwhile = gain_s > 0.1 * allowance_left_s(observation, machine) + 10
    return SetAllowance(machine, observation.now + allowance_s) if is_worthwhile else None


def allowance_left_s(observation: Observation, machine: Machine) -> float:
    """Returns what is left of a machine's allowance once its worker has paid for its transfers out of it."""
    attempt = observation.state.under_way_on(machine.name)
    paid_s = attempt.candidate.offer.allowance_s_for(ledger.transfer_usd(attempt)) if attempt else 0.0
    return max(0.0, (machine.expires_at or 0.0) - observation.now - paid_s)


def settle_cut(machine: Machine, heartbeat: Heartbeat | None, now: float) -> SetAllowance | None:
    """Returns the action that settles a requested cut, once the worker has confirmed it or its time has passed.

    A worker ignores a cut that leaves it no time to save, so such a cut is withdrawn.
    """
    if machine.cut_to is None or machine.expires_at is None:
        return None
    if heartbeat and heartbeat.cuts >= machine.cuts:
        return SetAllowance(machine, machine.cut_to)
    return SetAllowance(machine, machine.expires_at) if now >= machine.cut_to else None
