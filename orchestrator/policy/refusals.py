"""Which offers not to ask for again, given what the providers have said."""

from collections import defaultdict
from collections.abc import Sequence

from orchestrator.runs.records.refusals import Refused, Scope
from orchestrator.runs.records.state import RunState

_REJECTIONS = 3  # In one region, to give it up; and of such regions, to give the provider up.
# A deleted machine counts against a quota while it shuts down, which takes AWS's GPU machines up to tens of minutes.
_QUOTA_FREED_S = 3600.0


def in_force(state: RunState, history: Sequence[RunState] = ()) -> list[Refused]:
    """The refusals that rule offers out. A `resume` lifts them all. `history` holds the store's other runs."""
    recent = [refusal for refusal in state.refusals if refusal.at >= state.resumed_at]
    lasting = [each for each in recent if each.scope and not _met_deleted_machine(state, history, each)]
    return lasting + _repeated(state, recent)


def _met_deleted_machine(state: RunState, history: Sequence[RunState], refusal: Refused) -> bool:
    """Returns whether the quota may have been used up by a machine on its way out, of this run or of an earlier one."""
    if refusal.kind != "quota":
        return False
    own = [machine for machine in state.machines if machine.role == "worker" or machine.releasing]
    others = [machine for other in history for machine in other.machines if machine.gone_at]
    any_size = refusal.replace(scope=(refusal.scope or Scope()).replace(least_vcpus=0))
    return any(
        machine.billed_from is not None
        and machine.billed_from < refusal.at <= (machine.gone_at or refusal.at) + _QUOTA_FREED_S
        and any_size.rules_out(machine.offer)
        for machine in (*own, *others)
    )


def _repeated(state: RunState, recent: list[Refused]) -> list[Refused]:
    """An error that nobody has recognised says nothing of its reach, or of whether it will pass. Repeats do."""
    since = max((attempt.ended_at or 0 for attempt in state.attempts if attempt.heartbeat), default=0.0)
    by_region: dict[tuple[str, str], list[Refused]] = defaultdict(list)
    for refusal in recent:
        if refusal.kind == "rejected" and not refusal.scope and refusal.at >= since:
            by_region[refusal.offer.provider, refusal.offer.region].append(refusal)
    by_provider: dict[str, list[Refused]] = defaultdict(list)
    for (provider, region), rejections in by_region.items():
        if len(rejections) >= _REJECTIONS:
            by_provider[provider].append(rejections[-1].replace(scope=Scope(region=region)))
    return [
        refusal
        for regions in by_provider.values()
        for refusal in (regions if len(regions) < _REJECTIONS else [regions[-1].replace(scope=Scope())])
    ]
