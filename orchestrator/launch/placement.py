"""Finds the machines on which a job may run, and the budget that they call for."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

import psutil

from orchestrator.launch.options import LaunchOptions
from orchestrator.planning import auto_length, cpu_machines, planner
from orchestrator.planning.history.store_history import read_history
from orchestrator.planning.job import describe_job
from orchestrator.planning.result import Plan
from orchestrator.providers.registry import Providers, capabilities_of
from orchestrator.recipe.schema import Recipe
from orchestrator.runs.jobs.base import Job
from orchestrator.runs.records.offers import Candidate, ExecutionConfig, Offer
from orchestrator.runs.records.training_inputs import DEFAULT_SETUP, DataInfo, DerivedSetting, ModelSetup
from orchestrator.storage.base import Store


@dataclass(frozen=True)
class JobDefinition:
    """What a run will do, before it is known where. These are the fields of the same names in its spec."""

    recipe: Recipe
    job: Job
    data: DataInfo | None = None
    setup: ModelSetup = DEFAULT_SETUP
    derived: tuple[DerivedSetting, ...] | None = None


@dataclass(frozen=True)
class Placement:
    """Where a job may run. The supervisor chooses among the candidates whenever it needs a machine."""

    recipe: Recipe  # If only the user's own hosts were found, its providers are narrowed to those.
    candidates: tuple[Candidate, ...]
    budget_usd: float | None
    plan: Plan | None = None  # A job on this computer, or on CPUs, has none.
    storage_usd_per_gb_month: float = 0.0
    requests_usd_per_hour: float = 0.0
    # Under `train.steps: auto` the run is expected to take this many steps, and these settings were derived for them.
    planned_steps: int | None = None
    planned_tokens: float | None = None
    derived: tuple[DerivedSetting, ...] | None = None


def place_job(
    definition: JobDefinition,
    store: Store,
    options: LaunchOptions,
    *,
    with_more_nodes: bool = False,
    expected_steps: int | None = None,
) -> Placement:
    """Plans the job, and returns its candidates and its budget. Candidates on this computer come first.

    The keywords are those of `planner.plan`.
    """
    recipe = definition.recipe
    providers = Providers().chosen(recipe.compute)
    local = tuple(
        _unplanned_candidate(recipe, offer)
        for provider, names in providers.items()
        if not provider.capabilities.remote
        for offer in provider.offers(names).offers
    )
    if not any(provider.capabilities.remote for provider in providers):
        placement = Placement(recipe, local, recipe.limits.budget_usd)
        return _with_guessed_length(placement, definition, store.now()) if recipe.train.has_auto_steps else placement
    plan = None
    if work := definition.job.cpu_work:
        site, disk_gb = read_history(store, recipe).site, recipe.compute.disk_gb or cpu_machines.disk_gb(work)
        offers = [
            offer
            for provider, names in providers.items()
            for offer in provider.cpu_offers(provider.accounts(names).ready, disk_gb)
        ]
        remote: Sequence[Candidate] = cpu_machines.cpu_candidates(work, offers, recipe.compute, site)
        default_budget_usd = cpu_machines.default_budget_usd(remote)
    else:
        plan = planner.plan(
            recipe,
            prices=options.prices,
            to_rent=True,
            store=store,
            data=definition.data,
            optimize=options.optimize,
            setup=definition.setup,
            derived=definition.derived or (),
            needs_cuda_13=definition.job.needs_cuda_13,
            with_more_nodes=with_more_nodes,
            expected_steps=expected_steps,
        )
        site, remote, default_budget_usd = plan.site, plan.candidates, plan.default_budget_usd
        recipe = plan.job.recipe if plan.has_auto_length else recipe
    # The user has then agreed to no cloud, so one that comes to be on offer later must not be used.
    if all(candidate.offer.capabilities.owned for candidate in remote):
        owned_providers = tuple(dict.fromkeys(candidate.offer.provider for candidate in (*remote, *local)))
        recipe = recipe.changed("compute", providers=owned_providers)
    is_billed = any(candidate.offer.capabilities.billed for candidate in (*local, *remote))
    budget_usd = recipe.limits.budget_usd or (default_budget_usd if is_billed else None)
    placement = Placement(
        recipe, (*local, *remote), budget_usd, plan, site.storage_usd_per_gb_month, site.requests_usd_per_hour
    )
    if plan and plan.has_auto_length:
        return replace(
            placement,
            planned_steps=plan.ranked[0].steps,
            planned_tokens=plan.tokens(plan.ranked[0]),
            derived=plan.job.derived,
        )
    return placement


def _with_guessed_length(placement: Placement, definition: JobDefinition, now: float) -> Placement:
    """Returns the placement of `train.steps: auto` on this computer, whose speed is guessed until it is measured."""
    job = describe_job(definition.recipe, definition.data, definition.setup, definition.derived or ())
    if limits := auto_length.limits_at_launch(job.recipe, now):
        job = auto_length.sized_for(job, int(min(job.steps, limits.seconds / auto_length.guess_local_step_s(job))))
        tokens = job.steps * job.work.tokens_per_step if job.work else None
        placement = replace(
            placement, recipe=job.recipe, planned_steps=job.steps, planned_tokens=tokens, derived=job.derived
        )
    hours = job.most_steps * auto_length.guess_local_step_s(job) / 3600
    return replace(
        placement, candidates=tuple(candidate.replace(work_hours=hours) for candidate in placement.candidates)
    )


def local_threads(recipe: Recipe) -> int | None:
    """Returns the thread count of a job that may run on this computer. It is fixed, since sums depend on it."""
    if all(capabilities.remote for capabilities in capabilities_of(recipe)):
        return None
    return int(os.environ.get("OMP_NUM_THREADS") or psutil.cpu_count(logical=False) or 1)


def _unplanned_candidate(recipe: Recipe, offer: Offer) -> Candidate:
    """Returns a candidate with only the recipe's own settings. The worker chooses the rest from its hardware."""
    train = recipe.train
    execution = ExecutionConfig(
        micro_batch_size=train.micro_batch_size,
        activation_checkpointing=bool(train.activation_checkpointing or train.activation_offload),
        precision=train.precision,
        zero_stage=(2 if train.offload else 0) if train.zero_stage is None else train.zero_stage,
        offload=bool(train.offload),
        tiled_mlp=bool(train.tiled_mlp),
        activation_offload=bool(train.activation_offload),
        context_parallel=train.context_parallel or 1,
    )
    return Candidate(offer=offer, execution=execution)
