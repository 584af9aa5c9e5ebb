"""Allowances: how long a machine may live so that the budget holds with nobody watching.

An allowance counts on the highest price that the machine can reach, and grows as readings show a lower one.
A machine's allowance is reserved from before its launch until its deletion is confirmed. It shrinks only once
its worker has confirmed that the watchdog has the earlier end.
"""

from orchestrator.policy.actions import Extend
from orchestrator.policy.observation import Observation
from orchestrator.runs.billing import ledger
from orchestrator.runs.records.machines import PRICE_MARGIN, Machine
from orchestrator.runs.records.messages import Heartbeat
from orchestrator.runs.records.offers import Candidate, Offer
from orchestrator.runs.records.state import RunState

TEARDOWN_HOURS = 0.25  # Held back per machine, for a deletion that is slow or fails at first.
TEARDOWN_MAX_SHARE = 0.1  # Of the budget.
_SUPERVISOR_HOURS = 1.0  # A detached supervisor renews its own machine this far ahead.
SLOWEST_START_S = 4500.0  # A launch may take an hour. Only a worker that runs can have its allowance extended.
_OVERRUN = 1.5  # An allowance covers a job this much slower than expected, where the budget does.


def _teardown_usd(usd_per_hour: float, budget_usd: float) -> float:
    return min(usd_per_hour * TEARDOWN_HOURS, budget_usd * TEARDOWN_MAX_SHARE)


def _usd_per_hour(offer: Offer, machine: Machine | None) -> float:
    """Returns the most that it can cost: a spot price may rise, and a new machine may be dearer than its listing."""
    if machine:
        return machine.max_usd_per_hour + machine.offer.extras_usd_per_hour
    return (offer.max_usd_per_hour or offer.usd_per_hour * PRICE_MARGIN) + offer.extras_usd_per_hour


def unspent_usd(observation: Observation) -> float:
    budget_usd = observation.spec.budget_usd
    if budget_usd is None:
        return float("inf")
    state, now = observation.state, observation.now
    return budget_usd - ledger.spent_usd(observation.spec, state, now) - unseen_usd(state) - unread_usd(state, now)


def unread_usd(state: RunState, now: float) -> float:
    """Returns what is held back for prices that may have been higher than is booked, while nobody read them."""
    return sum(ledger.price_doubt_usd(machine, now) for machine in state.machines)


def unseen_usd(state: RunState) -> float:
    """Held back for machines that may have lasted longer than is booked, as through an outage of the store."""
    return sum(_unseen_hours(machine) * _usd_per_hour(machine.offer, machine) for machine in state.machines)


def _unseen_hours(machine: Machine) -> float:
    if machine.gone_by is None:
        return 0.0
    if machine.billed_from is not None:
        return max(0.0, machine.gone_by - (machine.billed_until or machine.gone_by)) / 3600
    # Nobody saw it at all. It may still have run, cut off from the store or with its heartbeat since lost.
    return 0.0 if machine.may_exist else (machine.gone_by - machine.requested_at) / 3600


def _unreserved_usd(observation: Observation, budget_usd: float, but: Machine | None) -> float:
    """What is neither spent nor promised to a machine other than `but`."""
    state, now = observation.state, observation.now
    free_usd = unspent_usd(observation)
    for machine in state.live_machines:
        # The worker pays for its transfers out of its allowance, by stopping sooner.
        paid_usd = ledger.transfer_usd(attempt) if (attempt := state.under_way_on(machine.name)) else 0.0
        if but and machine.name == but.name:
            free_usd += paid_usd
        elif machine.may_exist:
            rate = _usd_per_hour(machine.offer, machine)
            ahead_usd = ((machine.expires_at or now) - now) / 3600 * rate
            free_usd -= max(0.0, ahead_usd - paid_usd) + _teardown_usd(rate, budget_usd)
    return free_usd


def is_overdrawn(observation: Observation) -> bool:
    """Whether machines have been promised more than the budget, as they may after it is lowered."""
    budget_usd = observation.spec.budget_usd
    return budget_usd is not None and _unreserved_usd(observation, budget_usd, None) < 0


def worker_allowance_s(
    observation: Observation, candidate: Candidate, step: int, machine: Machine | None = None
) -> float | None:
    """From now; None for no limit. Part of a roomy budget stays free, to launch a replacement at once."""
    spec, rate = observation.spec, _usd_per_hour(candidate.offer, machine)
    if spec.budget_usd is None or not candidate.offer.capabilities.billed:
        return None
    pool_usd = _unreserved_usd(observation, spec.budget_usd, machine) - _ending_usd(candidate, rate, spec.budget_usd)
    pool_hours = max(0.0, pool_usd) / (rate + _overhead_usd_per_hour(observation))
    needed_hours = _OVERRUN * candidate.total_usd(observation.remaining(step)) / candidate.offer.total_usd_per_hour
    needed_hours += SLOWEST_START_S / 3600
    return 3600 * max(min(pool_hours, needed_hours), pool_hours / 2)


def shared_s(observation: Observation, machine: Machine, candidate: Candidate) -> float:
    """For how long the budget could hold both a working machine and a new one."""
    budget_usd = observation.spec.budget_usd or 0.0
    old_rate, new_rate = _usd_per_hour(machine.offer, machine), _usd_per_hour(candidate.offer, None)
    pool_usd = _unreserved_usd(observation, budget_usd, machine) - _teardown_usd(old_rate, budget_usd)
    attempt = observation.state.under_way_on(machine.name)
    pool_usd -= _ending_usd(candidate, new_rate, budget_usd) + (ledger.transfer_usd(attempt) if attempt else 0.0)
    return 3600 * max(0.0, pool_usd) / (old_rate + new_rate + _overhead_usd_per_hour(observation))


def _ending_usd(candidate: Candidate, usd_per_hour: float, budget_usd: float) -> float:
    return _teardown_usd(usd_per_hour, budget_usd) + candidate.transfer_usd(up_gb=candidate.checkpoint_gb)


def _overhead_usd_per_hour(observation: Observation) -> float:
    """Under an hour of a detached supervisor is reserved already; after that it needs its share."""
    spec, state = observation.spec, observation.state
    supervisor_rate = sum(m.offer.total_usd_per_hour for m in state.live_machines if m.role == "supervisor")
    return supervisor_rate + ledger.storage_usd_per_hour(spec, state) + spec.requests_usd_per_hour


def supervisor_allowance_s(observation: Observation, offer: Offer, machine: Machine | None = None) -> float | None:
    budget_usd, usd_per_hour = observation.spec.budget_usd, _usd_per_hour(offer, machine)
    if budget_usd is None:
        return None
    pool_usd = _unreserved_usd(observation, budget_usd, machine) - _teardown_usd(usd_per_hour, budget_usd)
    return 3600 * max(0.0, min(_SUPERVISOR_HOURS, min(pool_usd, budget_usd / 4) / usd_per_hour))


def extension(observation: Observation, machine: Machine, allowance_s: float | None) -> Extend | None:
    """Only a gain of a tenth is worth an event."""
    if allowance_s is None or machine.expires_at is None or machine.cut_to:
        return None
    left_s = max(0.0, machine.expires_at - observation.now)
    return Extend(machine, observation.now + allowance_s) if allowance_s > 1.1 * left_s + 10 else None


def settled_cut(machine: Machine, heartbeat: Heartbeat | None, now: float) -> Extend | None:
    """A worker does not take a cut that comes too late for it to save, so that one is withdrawn."""
    if machine.cut_to is None or machine.expires_at is None:
        return None
    if heartbeat and heartbeat.cuts >= machine.cuts:
        return Extend(machine, machine.cut_to)
    return Extend(machine, machine.expires_at) if now >= machine.cut_to else None
