"""Decides which offers not to ask for again, given the providers' refusals."""

from collections import defaultdict
from collections.abc import Sequence

from orchestrator.runs.records.refusals import RefusedLaunch, Scope
from orchestrator.runs.records.state import RunState

# This many unrecognised refusals rule out a region, and this many such regions rule out the provider.
_MAX_REJECTIONS = 3
# A deleted machine counts against a quota while it shuts down, which takes AWS's GPU machines up to tens of minutes.
_QUOTA_FREED_S = 3600.0


def in_force(state: RunState, history: Sequence[RunState] = ()) -> list[RefusedLaunch]:
    """Returns the refusals that rule offers out. A `resume` lifts them all. `history` holds the store's other runs."""
    recent = [refusal for refusal in state.refusals if refusal.at >= state.resumed_at]
    lasting = [refusal for refusal in recent if refusal.scope and not _is_quota_being_freed(state, history, refusal)]
    return lasting + _repeated_rejections(state, recent)


def _is_quota_being_freed(state: RunState, history: Sequence[RunState], refusal: RefusedLaunch) -> bool:
    """Returns whether the quota may have been used up by a machine of this store that was still shutting down."""
    if refusal.kind != "quota":
        return False
    of_this_run = [machine for machine in state.machines if machine.role == "worker" or machine.releasing]
    of_other_runs = [machine for other in history for machine in other.machines if machine.gone_at]
    any_size = refusal.replace(scope=(refusal.scope or Scope()).replace(least_vcpus=0))
    return any(
        machine.billed_from is not None
        and machine.billed_from < refusal.at <= (machine.gone_at or refusal.at) + _QUOTA_FREED_S
        and any_size.rules_out(machine.offer)
        for machine in (*of_this_run, *of_other_runs)
    )


def _repeated_rejections(state: RunState, recent: list[RefusedLaunch]) -> list[RefusedLaunch]:
    """Returns a refusal of each region or provider that has given unrecognised errors repeatedly.

    One such error says nothing about which offers it affects, or whether it will pass. The count begins anew once a
    worker has run.
    """
    since = max((attempt.ended_at or 0 for attempt in state.attempts if attempt.heartbeat), default=0.0)
    by_region: dict[tuple[str, str], list[RefusedLaunch]] = defaultdict(list)
    for refusal in recent:
        if refusal.kind == "rejected" and not refusal.scope and refusal.at >= since:
            by_region[refusal.offer.provider, refusal.offer.region].append(refusal)
    by_provider: dict[str, list[RefusedLaunch]] = defaultdict(list)
    for (provider, region), rejections in by_region.items():
        if len(rejections) >= _MAX_REJECTIONS:
            by_provider[provider].append(rejections[-1].replace(scope=Scope(region=region)))
    return [
        refusal
        for regions in by_provider.values()
        for refusal in (regions if len(regions) < _MAX_REJECTIONS else [regions[-1].replace(scope=Scope())])
    ]
