"""Which offers not to ask for again, given what the providers have said."""

from collections import defaultdict

from orchestrator.runs.records import Refused, RunState, Scope

_REJECTIONS = 3  # In one region, to give it up; and of such regions, to give the provider up.
_QUOTA_FREED_S = 300.0  # A deleted machine counts against a quota while it shuts down.


def in_force(state: RunState) -> list[Refused]:
    """The refusals that rule offers out. A `resume` lifts them all."""
    recent = [refusal for refusal in state.refusals if refusal.at >= state.resumed_at]
    lasting = [refusal for refusal in recent if refusal.lasting_scope and not _met_own_machine(state, refusal)]
    return lasting + _repeated(state, recent)


def _met_own_machine(state: RunState, refusal: Refused) -> bool:
    """A replacement is asked for while the machine that it replaces may still use the quota up."""
    return refusal.kind == "quota" and any(
        machine.role == "worker"
        and machine.billed_from is not None
        and machine.billed_from < refusal.at <= (machine.gone_at or refusal.at) + _QUOTA_FREED_S
        and refusal.but(scope=(refusal.lasting_scope or Scope()).but(least_vcpus=0)).rules_out(machine.offer)
        for machine in state.machines
    )


def _repeated(state: RunState, recent: list[Refused]) -> list[Refused]:
    """An error that nobody has recognised says nothing of its reach, or of whether it will pass. Repeats do."""
    since = max((attempt.ended_at or 0 for attempt in state.attempts if attempt.beat), default=0.0)
    by_region: dict[tuple[str, str], list[Refused]] = defaultdict(list)
    for refusal in recent:
        if refusal.kind == "rejected" and not refusal.scope and refusal.at >= since:
            by_region[refusal.offer.provider, refusal.offer.region].append(refusal)
    by_provider: dict[str, list[Refused]] = defaultdict(list)
    for (provider, region), rejections in by_region.items():
        if len(rejections) >= _REJECTIONS:
            by_provider[provider].append(rejections[-1].but(scope=Scope(region=region)))
    return [
        refusal
        for regions in by_provider.values()
        for refusal in (regions if len(regions) < _REJECTIONS else [regions[-1].but(scope=Scope())])
    ]
