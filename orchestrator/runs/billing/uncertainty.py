"""Computes how far a bill can be from the invoice, where nobody saw a machine begin or end, or its price move."""

from dataclasses import dataclass

from orchestrator.runs.billing import ledger
from orchestrator.runs.records.machines import PRICE_MARGIN, Machine
from orchestrator.runs.records.state import RunState

_NOTABLE_SHARE = 0.02  # An uncertainty below this share of the bill is not mentioned.
_READ_WITHIN_S = 900.0  # A running supervisor reads a spot price again within this long.
_MIN_SPOT_SHARE = 0.1  # A spot price stays above this share of its ceiling, since discounts go up to about 90%.


@dataclass(frozen=True)
class BillRange:
    low_usd: float
    high_usd: float
    reasons: tuple[str, ...]  # There are none if the range is too narrow to matter.


def bill_range(state: RunState, total_usd: float, now: float, *, supervised: bool) -> BillRange:
    low_usd = high_usd = total_usd
    reasons = []
    for machine in state.machines:
        if machine.offer.capabilities.queued:  # Its allocations are billed by their own heartbeats.
            continue
        least_s, most_s, causes = _lifetime_range(state, machine, now, supervised)
        recorded_usd, recorded_s = ledger.machine_usd(machine, now), ledger.machine_hours(machine, now) * 3600
        usd_per_s, margin = machine.offer.total_usd_per_hour / 3600, 1.0 if machine.priced else PRICE_MARGIN
        causes += [] if machine.priced else ["its provider was not asked for its price"]
        shortest_usd = ledger.machine_usd(machine.replace(billed_until=machine.began_at + least_s), now)
        less_usd = max(0.0, recorded_usd - shortest_usd / margin)
        more_usd = max(0.0, (recorded_usd + (most_s - recorded_s) * usd_per_s) * margin - recorded_usd)
        if machine.offer.max_usd_per_hour:
            fall_usd, rise_usd = _price_range(machine, most_s, now, supervised)
            less_usd, more_usd = min(recorded_usd, less_usd + fall_usd), more_usd + rise_usd
            if fall_usd + rise_usd > _NOTABLE_SHARE * recorded_usd:
                causes.append("its spot price may have moved while nobody read it")
        low_usd, high_usd = low_usd - less_usd, high_usd + more_usd
        if causes and less_usd + more_usd > _NOTABLE_SHARE * total_usd / len(state.machines):
            reasons.append(f"{machine.name}: {'; '.join(causes)}.")
    is_wide = high_usd - low_usd > _NOTABLE_SHARE * total_usd
    return BillRange(max(0.0, low_usd), high_usd, tuple(reasons) if is_wide else ())


def _price_range(machine: Machine, most_s: float, now: float, supervised: bool) -> tuple[float, float]:
    """Returns how much less and how much more a machine can have cost, by changes of its spot price alone."""
    end = machine.began_at + most_s
    if supervised and not machine.billed_until and now - machine.priced_until < _READ_WITHIN_S:
        end = min(end, machine.priced_until)  # The supervisor's next reading will give the price after that.
    fall_usd = rise_usd = 0.0
    for hours, span in ledger.priced_hours(machine.replace(billed_from=machine.began_at, billed_until=end), now):
        rise = span.max_usd_per_hour - span.usd_per_hour
        fall = rise if span.watched else max(0.0, span.usd_per_hour - _MIN_SPOT_SHARE * span.max_usd_per_hour)
        fall_usd, rise_usd = fall_usd + hours * fall, rise_usd + hours * rise
    return fall_usd, rise_usd


def _lifetime_range(state: RunState, machine: Machine, now: float, supervised: bool) -> tuple[float, float, list[str]]:
    """Returns the least and the most seconds for which a machine can have existed, and why the two differ."""
    if machine.billed_from is None and not machine.may_exist and machine.gone_by is None:
        return 0.0, 0.0, []
    heartbeats = [
        attempt.heartbeat
        for attempt in (*state.standbys, *state.attempts)
        if attempt.machine == machine.name and attempt.heartbeat
    ]
    latest_end = machine.gone_by or machine.billed_until or now
    earliest_end, latest_start, causes = latest_end, machine.began_at, []
    if machine.created_at is None and machine.billed_from in (None, machine.requested_at):
        latest_start = heartbeats[0].started_at if heartbeats else latest_end
        causes.append("its launch did not see when it was made")
    if machine.gone_by or not (machine.billed_until or supervised):
        earliest_end = min(latest_end, heartbeats[-1].at) if heartbeats else latest_start
        causes.append("nobody saw when it went" if machine.gone_by else "no supervisor is watching whether it is gone")
    return max(0.0, earliest_end - latest_start), max(0.0, latest_end - machine.began_at), causes
