"""A plan, and its JSON form."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from orchestrator.defaults.shown import as_json
from orchestrator.planning.estimates.cost import Estimate
from orchestrator.planning.estimates.estimator import Rejection
from orchestrator.planning.job import JobProfile
from orchestrator.planning.market.transfer import Site
from orchestrator.policy.market import reason
from orchestrator.runs.records.offers import Candidate

LEAST_BUDGET_USD = 5.0
_BUDGET_MARGIN = 2.0
_CEILING_MARGIN = 1.25
_MAX_JSON_OPTIONS = 1000


@dataclass(frozen=True)
class Plan:
    job: JobProfile
    site: Site
    source: str  # Of the prices, for people.
    reference: bool  # They are the bundled ones, at which nothing is rented.
    optimize: Literal["cost", "time"]
    ranked: Sequence[Estimate] = ()
    candidates: Sequence[Candidate] = ()  # What the supervisor may fall back to.
    rejected: Sequence[Rejection] = ()
    notes: Sequence[str] = ()  # Warnings.
    tips: Sequence[str] = ()
    problem: str | None = None  # Why there is no option, and what would help.
    project_factor: float = 2.5  # A practitioners' rule for trial runs and false starts.

    @property
    def options(self) -> list[Candidate]:
        return [estimate.candidate for estimate in self.ranked]

    @property
    def storage_usd_per_gb_month(self) -> float:
        return self.site.storage_usd_per_gb_month

    @property
    def default_budget_usd(self) -> float:
        """Enough to finish on-demand, or at a second provider, even if the estimate is off.

        It also lets the chosen machine finish with no supervisor, when its allowance counts on its highest price.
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
        return self.project_factor * self.ranked[0].candidate.total_usd() if self.ranked and self.job.is_sized else None

    def usd_per_million_tokens(self, candidate: Candidate) -> float | None:
        """Without the start, which is paid once."""
        tokens = self.job.steps * self.job.work.tokens_per_step if self.job.work else 0
        return 1e6 * (candidate.total_usd() - candidate.total_usd(0)) / tokens if tokens else None

    def to_json(self) -> dict[str, Any]:
        return {
            "options": [self._option_json(estimate) for estimate in self.ranked[:_MAX_JSON_OPTIONS]],
            "rejected": [{"gpu": each.gpu, "gpu_count": each.gpu_count, "why": each.why} for each in self.rejected],
            "reference_prices": self.reference,
            "project_usd": self.project_usd,
            "derived": as_json(self.job.derived),
            "notes": [*self.notes, *self.tips],
        } | ({"error": self.problem} if self.problem else {})

    def _option_json(self, estimate: Estimate) -> dict[str, Any]:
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
            "range_usd": [candidate.total_usd(share) for share in estimate.spread],
            "parts_usd": estimate.parts_usd,
            "settings": candidate.execution.model_dump() if self.job.work else None,
            "usd_per_million_tokens": self.usd_per_million_tokens(candidate),
        }
        unknown = ("hours", "total_usd", "range_usd", "parts_usd")
        return figures if self.job.is_sized else figures | dict.fromkeys(unknown) | {"why": candidate.offer.market}
