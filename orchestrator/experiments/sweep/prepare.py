"""Check and plan every trial of a sweep before anything is rented, then store the plan."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from orchestrator.defaults.training import settle, total_steps, unsettled
from orchestrator.experiments.sweep import space
from orchestrator.experiments.sweep.records import Sweep, SweepKeys, Trial
from orchestrator.experiments.sweep.results import load_sweep
from orchestrator.experiments.sweep.runner import hold
from orchestrator.launch.checks import check_name_is_free
from orchestrator.launch.create import upload
from orchestrator.launch.options import LaunchOptions
from orchestrator.launch.prepare import GroupMembership, LaunchPlan, prepare_launch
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
from orchestrator.runs.people import this_person
from orchestrator.runs.records import codec
from orchestrator.runs.records.migrations import former_sweep_sets
from orchestrator.runs.records.spec import RunSpec
from orchestrator.storage.base import Store
from orchestrator.storage.open import open_store

_LIGHT = WEIGHTS | TUNING | SCRIPT  # Trials that differ in nothing else share their data and their plan.
_BUDGET_MARGIN = 2.0
_LONGEST_SUFFIX = len(f"-trial-{space.MAX_TRIALS}")


@dataclass(frozen=True)
class SweepRequest:
    """What `orch sweep` was given."""

    path: Path
    sets: Sequence[str] = ()
    options: LaunchOptions = field(default_factory=LaunchOptions)
    has_former_defaults: bool = False

    def recipe(self, *sets: str) -> Recipe:
        return load_recipe(self.path, [*self.sets, *sets])


@dataclass(frozen=True)
class SweepPlan:
    sweep: Sweep
    trials: Sequence[LaunchPlan]
    estimate_usd: float
    notes: Sequence[str] = ()

    @property
    def store(self) -> Store:
        return self.trials[0].store


def prepare_sweep(request: SweepRequest, progress: Callable[[str], None] = lambda _: None) -> SweepPlan:
    recipe = request.recipe()
    section = space.section_of(recipe)
    if len(recipe.name) + _LONGEST_SUFFIX > MAX_NAME_LENGTH:
        raise InputError(f"A sweep's name may have {MAX_NAME_LENGTH - _LONGEST_SUFFIX} characters. Use --name.")
    _check_size(request, recipe)
    drawn = list(space.draw(section, recipe.train.seed))
    width = len(str(len(drawn)))
    trials = [Trial(run=f"{recipe.name}-trial-{n:0{width}}", values=values) for n, values in enumerate(drawn, 1)]
    recipes = [_whole_recipe(request, trial) for trial in trials]

    shared: dict[tuple[str, ...], LaunchPlan] = {}
    launch_plans = []
    for trial, whole in zip(trials, recipes, strict=True):
        light = {key: value for key, value in trial.values.items() if affects(key) in _LIGHT}
        heavy = tuple(value for key, value in trial.values.items() if key not in light)
        if heavy not in shared:
            shared[heavy] = _prepare_trial(request, recipe.name, whole, trial, progress)
        spec = shared[heavy].spec
        check_name_is_free(shared[heavy].store, trial.run)
        threads = spec.threads and max(1, spec.threads // min(section.parallel, len(trials)))
        as_written = unsettled(spec.recipe, spec.derived or ())
        own, derived = settle(
            override(as_written, [f"name={trial.run}", *space.as_sets(light)]), spec.data, whole.train
        )
        if own.start.adapter and own.lora.model_copy(update={"dropout": spec.recipe.lora.dropout}) != spec.recipe.lora:
            raise InputError("The trials go on from an adapter, so of `lora` a sweep can vary only the dropout.")
        launch_plans.append(replace(shared[heavy], spec=spec.replace(recipe=own, derived=derived, threads=threads)))

    estimate_usd = sum(
        launch_plan.plan.options[0].total_usd()
        for launch_plan in launch_plans
        if launch_plan.plan and launch_plan.spec.billed
    )
    fallback_usd = max(launch_plan.spec.budget_usd or 0.0 for launch_plan in launch_plans)
    default_usd = math.ceil(_BUDGET_MARGIN * estimate_usd + fallback_usd) or None
    sweep = Sweep(recipe=recipe, local=launch_plans[0].spec.local, trials=tuple(trials), launched_by=this_person())
    sweep = sweep.replace(budget_usd=stated_budget_usd(recipe) or default_usd, derives=True)
    return SweepPlan(
        sweep,
        launch_plans,
        estimate_usd,
        [*launch_plans[0].warnings, *_notes(sweep, estimate_usd, launch_plans[0].spec)],
    )


def create_sweep(launch_plan: SweepPlan) -> None:
    store, keys = launch_plan.store, SweepKeys(launch_plan.sweep.name)
    uploaded: dict[int, RunSpec] = {}
    with hold(store, launch_plan.sweep.name) as lease:
        if load_sweep(store, launch_plan.sweep.name):
            raise InputError(f"A sweep named {launch_plan.sweep.name} has just been created in {store.url}.")
        for trial in launch_plan.trials:
            if id(trial.folders) not in uploaded:  # Trials that share a plan share this object.
                uploaded[id(trial.folders)] = upload(trial, is_new=True)
            lease.keep()
            spec = trial.spec.replace(uploads=uploaded[id(trial.folders)].uploads, stored_at=store.url)
            codec.write(store, keys.planned(spec.name), spec)
        codec.write(store, keys.record, launch_plan.sweep)
    remember_store(store, launch_plan.sweep.name)


def stated_budget_usd(recipe: Recipe) -> float | None:
    """`limits.budget_usd` bounds all that the command rents, so the trials can have no more."""
    stated = (recipe.limits.budget_usd, recipe.sweep.budget_usd if recipe.sweep else None)
    return min(filter(None, stated), default=None)


def store_of(request: SweepRequest) -> Store:
    return open_store(store_url(request.options.store, request.recipe()) or DEFAULT_STORE)


def find_sweep(request: SweepRequest) -> tuple[Store, Sweep | None]:
    store = store_of(request)
    return store, load_sweep(store, request.recipe().name)


def as_begun(stored: Sweep, request: SweepRequest) -> SweepRequest:
    """A sweep from before defaults were derived goes on with the former ones, and so does its winner."""
    if stored.derives:
        return request
    sets = former_sweep_sets(request.recipe(), stored.recipe)
    return replace(request, sets=[*request.sets, *sets], has_former_defaults=True)


def continued(stored: Sweep, request: SweepRequest) -> Sweep:
    """The stored sweep with what may change on the way, such as its budget, since no trial was planned with it."""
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


def _whole_recipe(request: SweepRequest, trial: Trial) -> Recipe:
    try:
        return request.recipe(*space.as_sets(trial.values))
    except InputError as error:
        cause = str(error).replace("--set: ", "")
        raise InputError(
            f"sweep.parameters gives a trial {', '.join(space.as_sets(trial.values))}:\n{cause}"
        ) from error


def _trial_recipe(whole: Recipe, trial: Trial, whole_steps: int | None = None) -> Recipe:
    sets = space.shortening(whole, space.section_of(whole), whole_steps)
    return override(whole.without_limits(), [f"name={trial.run}", *sets])


def _prepare_trial(
    request: SweepRequest, sweep: str, whole: Recipe, trial: Trial, progress: Callable[[str], None]
) -> LaunchPlan:
    def prepared(whole_steps: int | None) -> LaunchPlan:
        recipe = _trial_recipe(whole, trial, whole_steps)
        return prepare_launch(recipe, request.options, group=GroupMembership(sweep, whole.train), progress=progress)

    launch_plan = prepared(None)
    if (data := launch_plan.spec.data) is None:
        return launch_plan
    if not data.eval_sequences:
        raise InputError("No rows are held out to rank the trials by. Raise data.eval_fraction or sweep.rows.")
    # A trial that went on for longer than the winner will would be ranked by how it overfits.
    as_whole = launch_plan.spec.recipe.changed("train", steps=whole.train.steps, epochs=whole.train.epochs)
    whole_steps = math.ceil(total_steps(settle(as_whole, data).recipe, data) / data.sampled_share)
    return prepared(whole_steps) if whole_steps < (launch_plan.spec.recipe.train.steps or 0) else launch_plan


def _check_size(request: SweepRequest, recipe: Recipe) -> None:
    section = space.section_of(recipe)
    trials = space.count(section)
    if trials <= space.MAX_TRIALS:
        return
    trial = Trial(run="trial", values=next(space.draw(section, 0)))
    first = _trial_recipe(_whole_recipe(request, trial), trial)
    cost = ""
    try:
        if options := plan(first, prices=request.options.prices).options:
            cost = f", which would cost about {usd(min(trials, 10**300) * options[0].total_usd())} on rented GPUs"
    except OrchError as error:
        cost = f" (their cost cannot be estimated: {error})"
    raise InputError(
        f"The sweep has {trials:,} trials{cost}. The limit is {space.MAX_TRIALS}. "
        "Shorten the lists, or draw some at random with --set sweep.trials=30."
    )


def _notes(sweep: Sweep, estimate_usd: float, first: RunSpec) -> list[str]:
    notes = []
    rented_usd = [candidate.total_usd() for candidate in first.candidates if not candidate.offer.capabilities.owned]
    if rented_usd and any(candidate.offer.capabilities.shared for candidate in first.candidates):
        notes.append(
            f"A trial that finds your hosts busy, also with other trials, is rented for about {usd(min(rented_usd))} "
            "if the budget holds that. With --provider host it waits for its turn."
        )
    if varied := [key for key in sweep.trials[0].values if DATA in affects(key)]:
        notes.append(f"Varying {', '.join(varied)} can change the held-out tokens, so the losses may not compare.")
    if sweep.budget_usd and estimate_usd > sweep.budget_usd:
        notes.append(f"The budget of {usd(sweep.budget_usd)} may run out before the last trials start.")
    return notes
