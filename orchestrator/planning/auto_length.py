"""Plans `train.steps: auto`: how far each machine would get within the limits, and which gets furthest."""

import math
import os
import shutil
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

from orchestrator.defaults.training import FilledRecipe, derive_for_length, total_steps
from orchestrator.planning.estimates.cost import Estimate, estimate
from orchestrator.planning.job import JobProfile
from orchestrator.planning.market.transfer import StoreSite
from orchestrator.policy import market
from orchestrator.policy.auto_steps import LimitsLeft
from orchestrator.recipe.schema import Recipe
from orchestrator.recipe.values import deadline_time
from orchestrator.runs.records.cooldown import Cause
from orchestrator.runs.records.offers import Candidate

# These figures give a guess at this computer's speed, which only sizes the warm-up and the batch.
_FLOPS_PER_PARAMETER, _CORE_FLOPS, _GPU_FLOPS, _LEAST_STEP_S = 6, 3e10, 3e13, 0.02
_FIRST_GUESS_TOKENS = 1e8


class Reach(NamedTuple):
    """How far one machine would get."""

    estimate: Estimate
    candidate: Candidate  # Its hours are for the most steps that the run may take, as the supervisor expects.
    steps: int
    cause: Cause


def limits_at_launch(recipe: Recipe, now: float) -> LimitsLeft | None:
    """Returns the limits that decide a recipe's length, or None if its length does not rest on any."""
    budget_usd, deadline = recipe.limits.budget_usd, recipe.limits.deadline
    if not (recipe.train.has_auto_steps and (budget_usd or deadline)):
        return None
    seconds = deadline_time(deadline, now) - now if deadline else math.inf
    return LimitsLeft(budget_usd or math.inf, seconds, budget_usd or math.inf)


def at_first_guess(job: JobProfile) -> JobProfile:
    """Returns the job at a length from which to scale, since at its greatest every start would read all of the data."""
    assert job.work
    return replace(job, steps=min(job.most_steps, math.ceil(_FIRST_GUESS_TOKENS / job.work.tokens_per_step)))


def for_most_steps(job: JobProfile, candidate: Candidate) -> Candidate:
    """Returns the candidate with its hours scaled to the most steps that the run may take."""
    return candidate.replace(work_hours=candidate.work_hours * job.most_steps / job.steps)


def _reach(job: JobProfile, found: Estimate, limits: LimitsLeft) -> Reach:
    candidate = for_most_steps(job, found.candidate)
    share = limits.share_on(candidate)
    if share >= 1:
        return Reach(found, candidate, job.most_steps, "data")
    return Reach(found, candidate, max(0, int(share * job.most_steps)), limits.nearer_limit(candidate))


def reaches_of(job: JobProfile, estimates: Sequence[Estimate], limits: LimitsLeft) -> list[Reach]:
    return [_reach(job, found, limits) for found in estimates]


def is_held_back_by_deadline(job: JobProfile, estimates: Sequence[Estimate], limits: LimitsLeft) -> bool:
    """Returns whether the deadline comes first on the machine that the budget alone would take furthest."""
    by_budget = reaches_of(job, estimates, replace(limits, seconds=math.inf))
    best = max(by_budget, key=lambda reach: (reach.steps, -reach.candidate.total_usd()), default=None)
    return not best or _reach(job, best.estimate, limits).cause == "deadline"


def rank_by_reach(job: JobProfile, reaches: Sequence[Reach], optimize: Literal["cost", "time"]) -> list[Reach]:
    """Returns the machines that can train at all and that the market setting allows, those with most steps first.

    Machines that would get through all of the data are ranked as for a job of that length.
    """
    compute, by_candidate = job.recipe.compute, {id(reach.candidate): reach for reach in reaches}
    complete = market.rank((reach.candidate for reach in reaches if reach.cause == "data"), compute, optimize=optimize)
    complete = market.prefer_faster(complete) if optimize == "cost" else complete
    limited = [
        reach
        for reach in reaches
        if reach.cause != "data" and reach.steps
        if market.is_allowed(reach.candidate, compute, reach.steps / job.most_steps)
    ]
    limited.sort(key=lambda reach: (-reach.steps, reach.candidate.total_usd()))
    return [*(by_candidate[id(candidate)] for candidate in complete), *limited]


def sized_for(job: JobProfile, steps: int) -> JobProfile:
    """Returns the job at the length of this many of its steps, with the derived settings that suit that length."""
    assert job.work
    tokens = max(1, steps) * job.work.tokens_per_step
    recipe, derived = derive_for_length(FilledRecipe(job.recipe, job.derived), job.data, tokens)
    work = replace(job.work, batch_size=recipe.batch_size * recipe.samples)
    most_steps = total_steps(recipe, job.data) if job.data or recipe.train.tokens else job.most_steps
    steps = min(most_steps, math.ceil(tokens / work.tokens_per_step))
    return replace(job, recipe=recipe, derived=derived, work=work, steps=steps, most_steps=most_steps)


def at_its_length(job: JobProfile, reach: Reach, site: StoreSite) -> Estimate:
    """Returns the machine's estimate for the steps that it would take."""
    found, candidate = reach.estimate, reach.estimate.candidate
    performance = replace(found.performance, hours=found.performance.hours * reach.steps / job.steps)
    job = replace(job, steps=reach.steps)
    priced = estimate(job, candidate.offer, performance, site, candidate.preemptions_per_hour, found.boot_s)
    return replace(priced, ends_by=reach.cause)


def guess_local_step_s(job: JobProfile) -> float:
    """Returns the rough time of a step on this computer, which may be off several times either way."""
    assert job.work
    flops = _GPU_FLOPS if shutil.which("nvidia-smi") else _CORE_FLOPS * (os.cpu_count() or 1)
    return _LEAST_STEP_S + _FLOPS_PER_PARAMETER * job.work.model.params * job.work.tokens_per_step / flops
