"""Checks and plans every trial of a sweep before anything is rented, and then stores the plan."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from orchestrator.defaults.training import derive_settings, total_steps, without_derived_settings
from orchestrator.experiments.sweep import space
from orchestrator.experiments.sweep.records import Sweep, Trial
from orchestrator.experiments.sweep.results import load_sweep
from orchestrator.experiments.sweep.runner import hold_sweep_lease
from orchestrator.launch.checks import check_name_is_free
from orchestrator.launch.create import upload
from orchestrator.launch.options import LaunchOptions
from orchestrator.launch.prepare import GroupMembership, LaunchPlan, affordable_tokens, prepare_launch
from orchestrator.messages.errors import InputError, OrchError
from orchestrator.messages.units import usd
from orchestrator.planning.planner import plan
from orchestrator.providers.registry import capabilities_of, with_provider
from orchestrator.recipe.keys import affects, differences
from orchestrator.recipe.load import load_recipe, override
from orchestrator.recipe.schema import Recipe
from orchestrator.recipe.tags import DATA, LIVE, SCRIPT, SHARED, TUNING, WEIGHTS
from orchestrator.recipe.values import MAX_NAME_LENGTH
from orchestrator.runs.locate import DEFAULT_STORE, remember_store, store_url
from orchestrator.runs.people import current_user
from orchestrator.runs.records import codec
from orchestrator.runs.records.layout import SweepKeys
from orchestrator.runs.records.migrations import former_sweep_sets
from orchestrator.runs.records.spec import RunSpec
from orchestrator.storage.base import Store
from orchestrator.storage.open import open_store

# Trials that differ only in keys with these tags share their prepared data and their plan.
_TAGS_SHARING_A_PLAN = WEIGHTS | TUNING | SCRIPT
_BUDGET_MARGIN = 2.0
_LONGEST_SUFFIX = len(f"-trial-{space.MAX_TRIALS}")


@dataclass(frozen=True)
class SweepRequest:
    """What `orch sweep` was given."""

    path: Path
    sets: Sequence[str] = ()
    options: LaunchOptions = field(default_factory=LaunchOptions)
    has_former_defaults: bool = False  # The sweep began before unset settings were derived, so it keeps fixed defaults.

    def recipe(self, *sets: str) -> Recipe:
        """Loads the recipe with the user's `--set` values, followed by `sets`."""
        return load_recipe(self.path, [*self.sets, *sets])


@dataclass(frozen=True)
class SweepPlan:
    """A sweep that is ready to be stored, with a launch plan for each trial."""

    sweep: Sweep
    trials: Sequence[LaunchPlan]
    estimate_usd: float
    notes: Sequence[str] = ()

    @property
    def store(self) -> Store:
        return self.trials[0].store


def prepare_sweep(request: SweepRequest, progress: Callable[[str], None] = lambda _: None) -> SweepPlan:
    """Draws the trials' values, plans each trial, and works out the sweep's budget."""
    recipe = request.recipe()
    section = space.section_of(recipe)
    if len(recipe.name) + _LONGEST_SUFFIX > MAX_NAME_LENGTH:
        raise InputError(f"A sweep's name may have {MAX_NAME_LENGTH - _LONGEST_SUFFIX} characters. Use --name.")
    _check_size(request, recipe)
    drawn = list(space.draw(section, recipe.train.seed))
    width = len(str(len(drawn)))
    trials = [
        Trial(run=f"{recipe.name}-trial-{number:0{width}}", values=values) for number, values in enumerate(drawn, 1)
    ]
    recipes = [_full_recipe(request, trial) for trial in trials]
    # The trials take the full run's batch, which under `steps: auto` suits the tokens that its limits allow.
    if recipe.train.has_auto_steps and (tokens := affordable_tokens(recipe, request.options)):
        recipes = [
            full if full.train.tokens or not full.train.has_auto_steps else full.changed("train", tokens=tokens)
            for full in recipes
        ]

    shared_plans: dict[tuple[str, ...], LaunchPlan] = {}
    launch_plans = []
    for trial, full_recipe in zip(trials, recipes, strict=True):
        # Values that affect only the training are applied to a shared plan. The others each need a plan of their own.
        tuned_values = {key: value for key, value in trial.values.items() if affects(key) in _TAGS_SHARING_A_PLAN}
        plan_key = tuple(value for key, value in trial.values.items() if key not in tuned_values)
        if plan_key not in shared_plans:
            shared_plans[plan_key] = _prepare_trial(request, recipe.name, full_recipe, trial, progress)
        spec = shared_plans[plan_key].spec
        check_name_is_free(shared_plans[plan_key].store, trial.run)
        threads = spec.threads and max(1, spec.threads // min(section.parallel, len(trials)))
        as_written = without_derived_settings(spec.recipe, spec.derived or ())
        trial_recipe, derived = derive_settings(
            override(as_written, [f"name={trial.run}", *space.as_sets(tuned_values)]), spec.data, full_recipe.train
        )
        if (
            trial_recipe.start.adapter
            and trial_recipe.lora.model_copy(update={"dropout": spec.recipe.lora.dropout}) != spec.recipe.lora
        ):
            raise InputError("The trials go on from an adapter, so of `lora` a sweep can vary only the dropout.")
        launch_plans.append(
            replace(shared_plans[plan_key], spec=spec.replace(recipe=trial_recipe, derived=derived, threads=threads))
        )

    estimate_usd = sum(
        launch_plan.cost_plan.options[0].total_usd()
        for launch_plan in launch_plans
        if launch_plan.cost_plan and launch_plan.spec.billed
    )
    fallback_usd = max(launch_plan.spec.budget_usd or 0.0 for launch_plan in launch_plans)
    default_usd = math.ceil(_BUDGET_MARGIN * estimate_usd + fallback_usd) or None
    sweep = Sweep(recipe=recipe, local=launch_plans[0].spec.local, trials=tuple(trials), launched_by=current_user())
    sweep = sweep.replace(budget_usd=stated_budget_usd(recipe) or default_usd, derives=True)
    return SweepPlan(
        sweep,
        launch_plans,
        estimate_usd,
        [*launch_plans[0].warnings, *_notes(sweep, estimate_usd, launch_plans[0].spec)],
    )


def create_sweep(sweep_plan: SweepPlan) -> None:
    """Uploads the trials' files, stores their specs, and then stores the sweep's record, which commits them."""
    store, keys = sweep_plan.store, SweepKeys(sweep_plan.sweep.name)
    uploaded: dict[int, RunSpec] = {}
    with hold_sweep_lease(store, sweep_plan.sweep.name) as lease:
        if load_sweep(store, sweep_plan.sweep.name):
            raise InputError(f"A sweep named {sweep_plan.sweep.name} has just been created in {store.url}.")
        for trial in sweep_plan.trials:
            if id(trial.folders) not in uploaded:  # Trials that share a plan share this object.
                uploaded[id(trial.folders)] = upload(trial, is_new=True)
            lease.renew_if_due()
            spec = trial.spec.replace(uploads=uploaded[id(trial.folders)].uploads, stored_at=store.url)
            codec.write(store, keys.planned(spec.name), spec)
        codec.write(store, keys.record, sweep_plan.sweep)
    remember_store(store, sweep_plan.sweep.name)


def stated_budget_usd(recipe: Recipe) -> float | None:
    """Returns the budget that the recipe gives the trials, which `limits.budget_usd` also bounds, or None."""
    stated = (recipe.limits.budget_usd, recipe.sweep.budget_usd if recipe.sweep else None)
    return min(filter(None, stated), default=None)


def store_of(request: SweepRequest) -> Store:
    return open_store(store_url(request.options.store, request.recipe()) or DEFAULT_STORE)


def find_sweep(request: SweepRequest) -> tuple[Store, Sweep | None]:
    store = store_of(request)
    return store, load_sweep(store, request.recipe().name)


def with_original_defaults(stored: Sweep, request: SweepRequest) -> SweepRequest:
    """Returns the request with the defaults that the stored sweep began with.

    A sweep from before settings were derived goes on with the former fixed defaults, and so does its winner.
    """
    if stored.derives:
        return request
    sets = former_sweep_sets(request.recipe(), stored.recipe)
    return replace(request, sets=[*request.sets, *sets], has_former_defaults=True)


def with_requested_changes(stored: Sweep, request: SweepRequest) -> Sweep:
    """Returns the stored sweep with the request's changes to settings that no trial was planned with, like the budget.

    Raises InputError if the request differs in anything else.
    """
    stored.check_known()
    recipe = request.recipe()
    if stored.local == any(
        capabilities.remote for capabilities in capabilities_of(with_provider(recipe, request.options.provider))
    ):
        how = "with" if stored.local else "without"
        raise InputError(f"The sweep {stored.name} was started {how} --provider local. Do the same, or use --name.")
    if any(affects(key) != LIVE | SHARED for key in differences(stored.recipe, recipe)):
        raise InputError(
            f"A sweep named {stored.name} exists, with other settings. To continue it, repeat its recipe and "
            "--set options. To start another, choose a name with --name."
        )
    return stored.replace(recipe=recipe, budget_usd=stated_budget_usd(recipe) or stored.budget_usd)


def _full_recipe(request: SweepRequest, trial: Trial) -> Recipe:
    """Returns the recipe of a full-length run with the trial's values."""
    try:
        return request.recipe(*space.as_sets(trial.values))
    except InputError as error:
        cause = str(error).replace("--set: ", "")
        raise InputError(
            f"sweep.parameters gives a trial {', '.join(space.as_sets(trial.values))}:\n{cause}"
        ) from error


def _trial_recipe(full_recipe: Recipe, trial: Trial, full_steps: int | None = None) -> Recipe:
    sets = space.trial_sets(full_recipe, space.section_of(full_recipe), full_steps)
    return override(full_recipe.without_limits(), [f"name={trial.run}", *sets])


def _prepare_trial(
    request: SweepRequest, sweep: str, full_recipe: Recipe, trial: Trial, progress: Callable[[str], None]
) -> LaunchPlan:
    """Plans one trial, with no more steps than the full run would have."""

    def plan_with(full_steps: int | None) -> LaunchPlan:
        recipe = _trial_recipe(full_recipe, trial, full_steps)
        return prepare_launch(
            recipe, request.options, group=GroupMembership(sweep, full_recipe.train), progress=progress
        )

    launch_plan = plan_with(None)
    if (data := launch_plan.spec.data) is None:
        return launch_plan
    if not data.eval_sequences:
        raise InputError("No rows are held out to rank the trials by. Raise data.eval_fraction or sweep.rows.")
    # A trial that trained for longer than the full run will would be ranked by how much it overfits.
    length = full_recipe.train.model_dump(include={"steps", "epochs", "tokens"})
    at_full_length = derive_settings(launch_plan.spec.recipe.changed("train", **length), data).recipe
    full_steps = math.ceil(total_steps(at_full_length, data) / (1 if length["tokens"] else data.sampled_share))
    return plan_with(full_steps) if full_steps < (launch_plan.spec.recipe.train.fixed_steps or 0) else launch_plan


def _check_size(request: SweepRequest, recipe: Recipe) -> None:
    """Raises InputError, with an estimate of the cost, if the sweep has too many trials."""
    section = space.section_of(recipe)
    trials = space.count(section)
    if trials <= space.MAX_TRIALS:
        return
    trial = Trial(run="trial", values=next(space.draw(section, 0)))
    first = _trial_recipe(_full_recipe(request, trial), trial)
    cost = ""
    try:
        if candidates := plan(first, prices=request.options.prices).options:
            cost = f", which would cost about {usd(min(trials, 10**300) * candidates[0].total_usd())} on rented GPUs"
    except OrchError as error:
        cost = f" (their cost cannot be estimated: {error})"
    raise InputError(
        f"The sweep has {trials:,} trials{cost}. The limit is {space.MAX_TRIALS}. "
        "Shorten the lists, or draw some at random with --set sweep.trials=30."
    )


def _notes(sweep: Sweep, estimate_usd: float, first_spec: RunSpec) -> list[str]:
    notes = []
    rented_usd = [
        candidate.total_usd() for candidate in first_spec.candidates if not candidate.offer.capabilities.owned
    ]
    if rented_usd and any(candidate.offer.capabilities.shared for candidate in first_spec.candidates):
        notes.append(
            f"A trial that finds your hosts busy, also with other trials, is rented for about {usd(min(rented_usd))} "
            "if the budget holds that. With --provider host it waits for its turn."
        )
    if varied := [key for key in sweep.trials[0].values if DATA in affects(key)]:
        notes.append(f"Varying {', '.join(varied)} can change the held-out tokens, so the losses may not compare.")
    if sweep.budget_usd and estimate_usd > sweep.budget_usd:
        notes.append(f"The budget of {usd(sweep.budget_usd)} may run out before the last trials start.")
    return notes
