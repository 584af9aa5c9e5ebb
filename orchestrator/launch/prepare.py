"""Checks and plans a launch, and builds its run's spec. Nothing is rented here, and no run is stored."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from orchestrator import __version__
from orchestrator.data.lookup import find_or_prepare
from orchestrator.data.preparation import Prepared, check_launchable, warnings_for
from orchestrator.defaults.training import derive_settings, total_steps
from orchestrator.launch import checks, smoke
from orchestrator.launch.options import LaunchOptions
from orchestrator.launch.placement import JobDefinition, local_threads, place_job
from orchestrator.launch.teacher import check_teacher_context
from orchestrator.launch.uploads import Folders, digest_of_model_in_place, find_uploads
from orchestrator.lineage.resolve import resolve_recipe
from orchestrator.messages.errors import OrchError
from orchestrator.models.pinning import pin_revisions
from orchestrator.planning.model_setup import decide_setup
from orchestrator.planning.result import Plan
from orchestrator.providers.registry import Providers, with_provider
from orchestrator.recipe.schema import Recipe, Train
from orchestrator.runs.jobs.kinds import job_of
from orchestrator.runs.locate import DEFAULT_STORE, store_url
from orchestrator.runs.records.offers import LOCAL
from orchestrator.runs.records.spec import RunSpec
from orchestrator.runs.records.training_inputs import DEFAULT_SETUP
from orchestrator.storage.base import Store
from orchestrator.storage.open import open_store

Progress = Callable[[str], None]


@dataclass(frozen=True)
class LaunchPlan:
    """A run that is ready to be stored, with everything that the user is shown before agreeing to it."""

    spec: RunSpec
    store: Store
    prepared: Prepared | None = None
    cost_plan: Plan | None = None  # A job on this computer, or on CPUs, has no cost plan.
    sent_secrets: Sequence[str] = ()  # These lines name the credentials and secrets that will reach a machine.
    warnings: Sequence[str] = ()
    folders: Folders = field(default_factory=dict)  # These folders have yet to be uploaded.

    @property
    def notes(self) -> list[str]:
        return [*self.warnings, *(self.cost_plan.notes if self.cost_plan else ())]


@dataclass(frozen=True)
class GroupMembership:
    """A run's part in a sweep or a bench."""

    name: str
    # A shortened trial derives its settings from those of the full run that it stands for.
    full_run: Train | None = None
    is_bench_trial: bool = False


def prepare_launch(
    recipe: Recipe,
    options: LaunchOptions,
    *,
    group: GroupMembership | None = None,
    progress: Progress = lambda _: None,
    advise: Progress | None = None,
) -> LaunchPlan:
    """Plans the launch of a user's recipe.

    `advise` gets any advice that should be shown before the data is prepared.
    """
    recipe = with_provider(resolve_recipe(recipe, options.store), LOCAL if options.smoke else options.provider)
    if options.smoke:
        recipe = smoke.shrink_recipe(recipe)
        options = replace(options, preempt_at=options.preempt_at or (smoke.KILL_AFTER_STEP,))
    options.check(recipe)
    progress("Checking the set-up")
    findings = checks.enforce(recipe, options.store, "smoke" if options.smoke else "launch")
    reward_warnings = [found.message for found in findings if (found.check, found.status) == ("rewards", "warning")]
    for provider in Providers().chosen(recipe.compute):
        provider.warm_up()  # SkyPilot's server takes half a minute to start, which overlaps the work below.
    store, prepared = open_store(store_url(options.store, recipe) or DEFAULT_STORE), None
    full_run = group.full_run if group else None
    if not recipe.command:
        progress("Preparing the data")
        try:
            recipe = pin_revisions(recipe)
            as_full_run = recipe.changed("train", steps=full_run.steps) if full_run else recipe
            prepared = find_or_prepare(as_full_run, store, progress, advise or progress)
            check_launchable(prepared)
            check_teacher_context(recipe, prepared.summary.longest)
        except OrchError as error:
            if options.smoke:
                raise type(error)(f"{error}\n{smoke.SUBSTITUTION_ADVICE}") from error
            raise
    data = prepared.info if prepared else None
    recipe, derived = derive_settings(recipe, data, full_run)
    setup, model_warnings = decide_setup(recipe, data, smoke=options.smoke) if data else (DEFAULT_SETUP, [])
    data_warnings = (prepared.notes if options.smoke else warnings_for(recipe, prepared)) if prepared else []
    progress("Planning")
    launch_plan = plan_job(JobDefinition(recipe, job_of(recipe), data, setup, derived), store, options, group=group)
    warnings = list(dict.fromkeys([*data_warnings, *reward_warnings, *model_warnings, *launch_plan.warnings]))
    return replace(launch_plan, prepared=prepared, warnings=warnings)


def affordable_tokens(recipe: Recipe, options: LaunchOptions) -> int | None:
    """Returns how many tokens a recipe with `train.steps: auto` would train, without preparing all of its data."""
    recipe = with_provider(resolve_recipe(recipe, options.store), options.provider)
    store = open_store(store_url(options.store, recipe) or DEFAULT_STORE)
    tokens = place_job(JobDefinition(recipe, job_of(recipe)), store, options).planned_tokens
    return round(tokens) if tokens else None


def plan_job(
    definition: JobDefinition,
    store: Store,
    options: LaunchOptions,
    *,
    group: GroupMembership | None = None,
    folders: Folders | None = None,
) -> LaunchPlan:
    """Builds the spec of a new run, for a job of any kind. `folders` are uploaded beside those of its recipe."""
    recipe, now = definition.recipe, store.now()
    deadline_at = checks.deadline_at(recipe, now)
    uploads = find_uploads(recipe, smoke=options.smoke)
    placement = place_job(definition, store, options)
    spec = RunSpec(
        recipe=placement.recipe,
        job=definition.job,
        created_at=now,
        orch_version=__version__,
        total_steps=total_steps(placement.recipe, definition.data) if definition.data else None,
        planned_steps=placement.planned_steps,
        data=definition.data,
        derived=placement.derived or definition.derived,
        setup=definition.setup,
        model_digest=digest_of_model_in_place(recipe),
        candidates=placement.candidates,
        optimize=options.optimize,
        budget_usd=placement.budget_usd,
        deadline_at=deadline_at,
        storage_usd_per_gb_month=placement.storage_usd_per_gb_month,
        requests_usd_per_hour=placement.requests_usd_per_hour,
        threads=local_threads(recipe),
        smoke=options.smoke,
        preempt_at=tuple(sorted(set(options.preempt_at))),
        ranks=tuple(options.ranks),
        keep_failed_s=options.keep_failed_s,
        group=group.name if group else None,
        is_bench_trial=bool(group and group.is_bench_trial),
    )
    sent_secrets = _check_and_list_secrets(spec, recipe, store, detach=options.detach)
    return LaunchPlan(
        spec, store, None, placement.plan, sent_secrets, uploads.warnings, uploads.folders | (folders or {})
    )


def replan(launch_plan: LaunchPlan, recipe: Recipe, options: LaunchOptions) -> LaunchPlan:
    """Returns the launch with another recipe for the same job, placed again at today's prices."""
    spec, store = launch_plan.spec, launch_plan.store
    definition = JobDefinition(recipe, spec.job, spec.data, spec.setup, spec.derived)
    # A resume plans without the run's limits, but its deadline may still need several nodes.
    placement = place_job(
        definition,
        store,
        replace(options, optimize=spec.optimize),
        with_more_nodes=spec.deadline_at is not None,
        expected_steps=spec.planned_steps,
    )
    spec = spec.replace(
        recipe=placement.recipe,
        candidates=placement.candidates,
        budget_usd=recipe.limits.budget_usd or spec.budget_usd or placement.budget_usd,
    )
    if not spec.local:  # A run that moves to this computer keeps its rates, since it still pays for what it stored.
        spec = spec.replace(
            storage_usd_per_gb_month=placement.storage_usd_per_gb_month,
            requests_usd_per_hour=placement.requests_usd_per_hour,
        )
    sent_secrets = _check_and_list_secrets(spec, recipe, store, detach=options.detach)
    return replace(launch_plan, spec=spec, cost_plan=placement.plan, sent_secrets=sent_secrets)


def _check_and_list_secrets(spec: RunSpec, recipe: Recipe, store: Store, *, detach: bool) -> list[str]:
    """Returns lines that name the secrets which the run's machines get.

    Raises OrchError if a script's key to the bucket could expire before the script ends.
    """
    providers = Providers().chosen(recipe.compute)
    if not any(provider.capabilities.remote for provider in providers):
        return []
    checks.check_key_outlasts_script(store, spec, detach=detach)
    is_detached = detach and not spec.needs_this_computer
    return [line for provider in providers for line in provider.describe_secrets(spec, store, is_detached)]
