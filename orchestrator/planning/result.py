"""A plan, and its JSON form."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from orchestrator.defaults.display import as_json
from orchestrator.planning.estimates.cost import Estimate
from orchestrator.planning.estimates.estimator import Rejection
from orchestrator.planning.job import JobProfile
from orchestrator.planning.market.transfer import StoreSite
from orchestrator.policy.market import reason
from orchestrator.runs.records.offers import Candidate

LEAST_BUDGET_USD = 5.0
_BUDGET_MARGIN = 2.0
_CEILING_MARGIN = 1.25
_MAX_JSON_CANDIDATES = 1000


@dataclass(frozen=True)
class Plan:
    """The ways to run a job, ranked, with the reasons why other machines were rejected."""

    job: JobProfile
    site: StoreSite
    source: str  # This tells the user where the prices came from.
    reference: bool  # The prices are the bundled reference prices, at which nothing is rented.
    optimize: Literal["cost", "time"]
    ranked: Sequence[Estimate] = ()
    candidates: Sequence[Candidate] = ()  # The supervisor may rent any of these, of which the first is the best.
    rejected: Sequence[Rejection] = ()
    notes: Sequence[str] = ()  # These are shown as warnings.
    tips: Sequence[str] = ()
    problem: str | None = None  # This says why there is no candidate, and what would help.
    # As a rule of thumb, a project with its trials and false starts costs this many times one run.
    project_factor: float = 2.5

    @property
    def options(self) -> list[Candidate]:
        """The ranked candidates, best first."""
        return [estimate.candidate for estimate in self.ranked]

    @property
    def storage_usd_per_gb_month(self) -> float:
        return self.site.storage_usd_per_gb_month

    @property
    def default_budget_usd(self) -> float:
        """A budget that is enough to finish on-demand, or at a second provider, even if the estimate is off.

        It also lets the chosen machine finish with no supervisor, when its allowance assumes the highest spot price.
        """
        best, rented = (
            self.ranked[0].candidate,
            [candidate for candidate in self.candidates if not candidate.offer.capabilities.owned],
        )
        fallbacks = (
            [candidate.total_usd() for candidate in self.candidates if candidate.offer.is_on_demand],
            [candidate.total_usd() for candidate in rented if candidate.offer.provider != best.offer.provider],
        )
        needed_usd = max(best.total_usd(), *(min(totals, default=0.0) for totals in fallbacks))
        return float(
            math.ceil(max(LEAST_BUDGET_USD, _BUDGET_MARGIN * needed_usd, _CEILING_MARGIN * best.max_total_usd()))
        )

    @property
    def project_usd(self) -> float | None:
        return (
            self.project_factor * self.ranked[0].candidate.total_usd()
            if self.ranked and self.job.has_known_size
            else None
        )

    @property
    def has_auto_length(self) -> bool:
        """Whether the limits decide the steps, so that each machine has its own number of them."""
        return bool(self.ranked) and self.ranked[0].ends_by != "steps"

    def tokens(self, estimate: Estimate) -> float:
        return estimate.steps * self.job.work.tokens_per_step if self.job.work else 0

    def range_usd(self, estimate: Estimate) -> list[float]:
        """Returns the least and the most that a machine should cost. `steps: auto` keeps to its budget."""
        most_usd = (self.has_auto_length and self.job.recipe.limits.budget_usd) or math.inf
        is_length_fixed = estimate.ends_by in ("steps", "data")
        return [
            min(most_usd, estimate.candidate.total_usd(share if is_length_fixed else 1.0)) for share in estimate.spread
        ]

    def usd_per_million_tokens(self, estimate: Estimate) -> float | None:
        """Returns the cost per million tokens, without the cost of starting, which is paid only once."""
        candidate, tokens = estimate.candidate, self.tokens(estimate)
        return 1e6 * (candidate.total_usd() - candidate.total_usd(0)) / tokens if tokens else None

    def to_json(self) -> dict[str, Any]:
        return {
            "options": [self._candidate_json(estimate) for estimate in self.ranked[:_MAX_JSON_CANDIDATES]],
            "rejected": [
                {"gpu": rejection.gpu, "gpu_count": rejection.gpu_count, "why": rejection.why}
                for rejection in self.rejected
            ],
            "reference_prices": self.reference,
            "project_usd": self.project_usd,
            "derived": as_json(self.job.derived),
            "notes": [*self.notes, *self.tips],
        } | ({"error": self.problem} if self.problem else {})

    def _candidate_json(self, estimate: Estimate) -> dict[str, Any]:
        candidate = estimate.candidate
        figures = candidate.offer.model_dump(
            exclude={"vcpus", "ram_gib", "capabilities", "allocation", "in_catalog"}
        ) | {
            "hours": candidate.hours(),
            "total_usd": candidate.total_usd(),
            "tokens_per_second": candidate.tokens_per_second,
            "peak_gib_per_gpu": candidate.peak_gib_per_gpu,
            "measured": candidate.measured,
            "why": reason(candidate, self.job.recipe.compute),
            "range_usd": self.range_usd(estimate),
            "parts_usd": estimate.parts_usd,
            "settings": candidate.execution.model_dump() if self.job.work else None,
            "usd_per_million_tokens": self.usd_per_million_tokens(estimate),
            "steps": estimate.steps or None,
            "tokens": round(self.tokens(estimate)) or None,
        }
        unknown = ("hours", "total_usd", "range_usd", "parts_usd", "steps", "tokens")
        return (
            figures if self.job.has_known_size else figures | dict.fromkeys(unknown) | {"why": candidate.offer.market}
        )
