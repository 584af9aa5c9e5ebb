"""Set replayed costs beside the optimum and any published ones."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from orchestrator.replay.market import Case, Trace
from orchestrator.replay.optimum import optimum_usd
from orchestrator.replay.playback import Policy, Replayed, replay


@dataclass(frozen=True)
class Compared:
    case: Case
    result: Replayed
    optimum_usd: float
    on_demand_usd: float

    def to_json(self) -> dict[str, Any]:
        stays = self.result.stays
        return {
            "group": self.case.group,
            "usd": self.result.usd,
            "met_deadline": self.result.met_deadline,
            "feasible": self.case.feasible,
            "finished_h": self.result.finished_h,
            "launches": len(stays),
            "preemptions": sum(stay.preempted for stay in stays),
            "optimum_usd": self.optimum_usd,
            "on_demand_usd": self.on_demand_usd,
        }


@dataclass(frozen=True)
class Total:
    """Sums over the cases that can meet their deadline."""

    group: str | None
    """None for all groups."""
    cases: int
    missed: int
    usd: float
    optimum_usd: float
    on_demand_usd: float
    published_usd: dict[str, float]
    """Of the policies that have a figure for every one of those cases."""


def compare(trace: Trace, case: Case, policy: Policy) -> Compared:
    return Compared(case, replay(trace, case, policy), optimum_usd(trace, case), case.on_demand_usd(trace))


def totals(compared: Sequence[Compared]) -> list[Total]:
    """One for each group, then one for all."""
    feasible = [each for each in compared if each.case.feasible]
    groups: dict[str | None, list[Compared]] = {}
    for each in feasible:
        groups.setdefault(each.case.group, []).append(each)
    return [_total(group, members) for group, members in (groups | {None: feasible}).items() if members]


def _total(group: str | None, members: Sequence[Compared]) -> Total:
    published = [each.case.published_usd for each in members]
    return Total(
        group=group,
        cases=len(members),
        missed=sum(not each.result.met_deadline for each in members),
        usd=sum(each.result.usd for each in members),
        optimum_usd=sum(each.optimum_usd for each in members),
        on_demand_usd=sum(each.on_demand_usd for each in members),
        published_usd={
            name: sum(costs[name] for costs in published)
            for name in published[0]
            if all(name in costs for costs in published)
        },
    )
