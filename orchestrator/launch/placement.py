"""Finds the machines on which a job may run, and the budget that they call for."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

import psutil

from orchestrator.launch.options import LaunchOptions
from orchestrator.planning import cpu_machines, planner
from orchestrator.planning.history.store_history import read_history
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


def place_job(definition: JobDefinition, store: Store, options: LaunchOptions) -> Placement:
    """Plans the job, and returns its candidates and its budget. Candidates on this computer come first."""
    recipe = definition.recipe
    providers = Providers().chosen(recipe.compute)
    local = tuple(
        _unplanned_candidate(recipe, offer)
        for provider, names in providers.items()
        if not provider.capabilities.remote
        for offer in provider.offers(names).offers
    )
    if not any(provider.capabilities.remote for provider in providers):
        return Placement(recipe, local, recipe.limits.budget_usd)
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
        )
        site, remote, default_budget_usd = plan.site, plan.candidates, plan.default_budget_usd
    # The user has then agreed to no cloud, so one that comes to be on offer later must not be used.
    if all(candidate.offer.capabilities.owned for candidate in remote):
        owned_providers = tuple(dict.fromkeys(candidate.offer.provider for candidate in (*remote, *local)))
        recipe = recipe.changed("compute", providers=owned_providers)
    is_billed = any(candidate.offer.capabilities.billed for candidate in (*local, *remote))
    budget_usd = recipe.limits.budget_usd or (default_budget_usd if is_billed else None)
    return Placement(
        recipe, (*local, *remote), budget_usd, plan, site.storage_usd_per_gb_month, site.requests_usd_per_hour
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
        activation_checkpointing=bool(train.activation_checkpointing),
        precision=train.precision,
        zero_stage=(2 if train.offload else 0) if train.zero_stage is None else train.zero_stage,
        offload=bool(train.offload),
    )
    return Candidate(offer=offer, execution=execution)
