"""Compares the cost of a replay with the optimum, with on-demand, and with published results."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from orchestrator.replay.market import Case, Trace
from orchestrator.replay.optimum import optimum_usd
from orchestrator.replay.playback import Policy, ReplayResult, replay


@dataclass(frozen=True)
class Comparison:
    """One case's replay, with the costs that it is compared to."""

    case: Case
    result: ReplayResult
    optimum_usd: float
    on_demand_usd: float

    def to_json(self) -> dict[str, Any]:
        machines = self.result.machines
        return {
            "group": self.case.group,
            "usd": self.result.usd,
            "met_deadline": self.result.met_deadline,
            "feasible": self.case.feasible,
            "finished_h": self.result.finished_h,
            "launches": len(machines),
            "preemptions": sum(machine.preempted for machine in machines),
            "optimum_usd": self.optimum_usd,
            "on_demand_usd": self.on_demand_usd,
        }


@dataclass(frozen=True)
class Total:
    """Sums over the cases that can meet their deadline."""

    group: str | None
    """The name of the cases' group, or None for the total over all groups."""
    cases: int
    missed: int
    usd: float
    optimum_usd: float
    on_demand_usd: float
    published_usd: dict[str, float]
    """The totals of the published policies that have a figure for every one of these cases."""


def compare(trace: Trace, case: Case, policy: Policy) -> Comparison:
    return Comparison(case, replay(trace, case, policy), optimum_usd(trace, case), case.on_demand_usd(trace))


def totals(comparisons: Sequence[Comparison]) -> list[Total]:
    """Returns a total for each group of cases, and then one over all groups."""
    feasible = [comparison for comparison in comparisons if comparison.case.feasible]
    groups: dict[str | None, list[Comparison]] = {}
    for comparison in feasible:
        groups.setdefault(comparison.case.group, []).append(comparison)
    return [_total(group, members) for group, members in (groups | {None: feasible}).items() if members]


def _total(group: str | None, members: Sequence[Comparison]) -> Total:
    published = [member.case.published_usd for member in members]
    return Total(
        group=group,
        cases=len(members),
        missed=sum(not member.result.met_deadline for member in members),
        usd=sum(member.result.usd for member in members),
        optimum_usd=sum(member.optimum_usd for member in members),
        on_demand_usd=sum(member.on_demand_usd for member in members),
        published_usd={
            name: sum(costs[name] for costs in published)
            for name in published[0]
            if all(name in costs for costs in published)
        },
    )
