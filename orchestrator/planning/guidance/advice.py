"""Tells a user, before anything is rented, about costly transfers and about ways to pay less."""

import math
from collections.abc import Iterator, Sequence

from orchestrator.messages.units import duration, size, usd
from orchestrator.planning.estimates.cost import Estimate
from orchestrator.planning.job import JobProfile
from orchestrator.planning.market.transfer import StoreSite
from orchestrator.policy.market import cost_usd
from orchestrator.recipe.schema import Recipe
from orchestrator.runs.records.offers import Candidate

BENCH_FROM_HOURS = 50.0
_NOTABLE_SHARE = 0.25  # Transfers or pauses for saving earn a warning when they exceed this share of the compute.
_NEGLIGIBLE_USD = 0.25
_DEADLINE_OVER_WORK = 1.5  # A suggested deadline is this many times the job's duration.


def warnings(job: JobProfile, site: StoreSite, ranked: Sequence[Estimate]) -> Iterator[str]:
    """Yields warnings about the best candidate, or about one that would be the best but for its transfers."""
    cheapest_compute = min(ranked, key=lambda entry: entry.candidate.offer.usd_per_hour * entry.candidate.hours())
    # Under `steps: auto`, the machine with the least compute may only be the one that trains least.
    for estimate in (ranked[0], cheapest_compute)[: 1 if job.recipe.train.has_auto_steps else 2]:
        parts = estimate.parts_usd
        transfer_usd = parts["checkpoint_egress"] + parts["downloads"]
        if transfer_usd > max(_NEGLIGIBLE_USD, _NOTABLE_SHARE * parts["compute"]):
            yield (
                f"On {estimate.candidate.offer}, transfers cost {usd(transfer_usd)} beside {usd(parts['compute'])} of "
                f"compute. To cut them, {' or '.join(_transfer_fixes(job, site, estimate))}."
            )
            break
    best = ranked[0]
    if (gpu := best.performance.gpu) and gpu.amd and job.work:
        yield f"The {gpu.model} trains on ROCm, where this estimate is least proven. `orch bench` measures it."
    if best.candidate.work_hours > (1 + _NOTABLE_SHARE) * best.performance.hours:
        saves = best.saves
        yield (
            f"Saving {size(best.candidate.checkpoint_gb * 1e9)} halts training for "
            f"{duration(saves.stall_s)} after every "
            f"{duration(saves.interval_s)}. Save less often, or choose a machine with the RAM to hold a checkpoint."
        )


def _transfer_fixes(job: JobProfile, site: StoreSite, estimate: Estimate) -> Iterator[str]:
    offer, parts, rules = estimate.candidate.offer, estimate.parts_usd, job.recipe.checkpoint
    if parts["checkpoint_egress"] < parts["downloads"] and site.egress_usd_per_gb:
        yield "keep the bucket on R2, which charges nothing for downloads"
    elif offer.provider in ("aws", "gcp"):
        yield f"keep the bucket at {offer.provider} in {offer.region}"
    else:
        yield "rent from a provider with free egress, such as runpod or lambda"
    if parts["checkpoint_egress"] and (isinstance(rules.every_steps, int) or rules.every_minutes or rules.every_epoch):
        yield "save less often (checkpoint.every_steps: auto)"


def why_not_cheapest(ranked: Sequence[Estimate]) -> Iterator[str]:
    """Yields the reason for choosing a machine that costs more than another with as many steps, if that was done."""
    best = ranked[0].candidate
    as_long = (estimate.candidate for estimate in ranked if estimate.steps == ranked[0].steps)
    cheapest = min(as_long, key=lambda candidate: cost_usd(candidate, 1.0))
    if (extra_usd := cost_usd(best, 1.0) - cost_usd(cheapest, 1.0)) > 0:
        yield (
            f"The choice ends {duration((cheapest.hours() - best.hours()) * 3600)} sooner than {cheapest.offer}. "
            f"It costs {usd(extra_usd)} more, which is less than the estimate can tell."
        )


def tips(job: JobProfile, ranked: Sequence[Estimate], candidates: Sequence[Candidate]) -> Iterator[str]:
    """Yields suggestions for paying less, or for measuring a long job first."""
    best, compute = ranked[0].candidate, job.recipe.compute
    if best.offer.capabilities.owned:
        return
    candidates = [candidate for candidate in candidates if not candidate.offer.capabilities.owned]
    is_over_the_rule = compute.market == "auto" and not best.offer.spot and best.hours() > compute.spot_max_hours
    if is_over_the_rule and not (job.recipe.train.has_auto_steps or job.recipe.limits.deadline):
        from orchestrator.policy.deadline.live import likely_saving_usd

        saving_usd = likely_saving_usd(candidates, _DEADLINE_OVER_WORK)
        if saving_usd and saving_usd >= 0.01:
            hours = math.ceil(_DEADLINE_OVER_WORK * best.hours())
            yield (
                f"A deadline would probably save {usd(saving_usd)} by using spot: "
                f"--set compute.market=deadline --set limits.deadline={hours}h"
            )
    if best.hours() > BENCH_FROM_HOURS and not best.measured:
        gpus = ",".join(list(dict.fromkeys(estimate.candidate.offer.gpu for estimate in ranked))[:3])
        command = f"orch bench RECIPE --gpus {gpus} --counts {best.offer.gpu_count}"
        yield f"A job of over {BENCH_FROM_HOURS:g} hours is worth measuring first: {command}"


def about_the_queue(recipe: Recipe, candidates: Sequence[Candidate]) -> Iterator[str]:
    """Yields what a run will do if its best candidate is a cluster that has no room now."""
    if not (offer := candidates[0].offer).is_busy:
        return
    waits = f"{offer.place} has no room for {offer.total_gpus}x {offer.gpu} now, so the run waits in its queue"
    if all(candidate.offer.capabilities.queued for candidate in candidates):
        yield f"{waits}."
    elif recipe.limits.deadline:
        yield f"{waits} for as long as limits.deadline allows, and then moves."
    else:
        yield f"{waits}. With a limits.deadline, it would move to the cloud in time."
