"""Check and plan a launch. Nothing is rented here, and no run is stored."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import psutil

from orchestrator import __version__
from orchestrator.data.obtaining import obtain
from orchestrator.data.preparation import Prepared, check_placed, warnings_for
from orchestrator.data.tokenizer import load_tokenizer
from orchestrator.defaults.training import settle, total_steps
from orchestrator.evaluation.prompts import order_folder, order_for
from orchestrator.files import hub
from orchestrator.launch import checks, workdir
from orchestrator.launch import smoke as smoke_test
from orchestrator.lineage import adapters
from orchestrator.lineage.resolve import resolved
from orchestrator.lineage.results import model_digest
from orchestrator.messages.errors import InputError, OrchError, require_extra
from orchestrator.planning import cpu_machines, planner
from orchestrator.planning.history.experience import consult
from orchestrator.planning.model_setup import decide_setup
from orchestrator.planning.result import Plan
from orchestrator.providers import wandb_login
from orchestrator.providers.registry import Providers, capabilities_of, with_provider
from orchestrator.recipe.schema import Recipe, Train
from orchestrator.runs.locate import DEFAULT_STORE, store_url
from orchestrator.runs.records.offers import LOCAL, Candidate, ExecutionConfig, Offer
from orchestrator.runs.records.spec import USUAL_SETUP, RunSpec
from orchestrator.storage.base import Store
from orchestrator.storage.open import open_store

Progress = Callable[[str], None]
MAX_LOCAL_RANKS = 64
MAX_KEPT_MINUTES = 60


@dataclass(frozen=True)
class LaunchPlan:
    spec: RunSpec
    store: Store
    prepared: Prepared | None = None
    plan: Plan | None = None  # None on this computer alone.
    sends: Sequence[str] = ()  # The credentials and secrets that will reach a machine.
    warnings: Sequence[str] = ()
    folders: dict[str, tuple[Path, list[Path]]] = field(default_factory=dict)  # To upload: kind -> folder, files.

    @property
    def notes(self) -> list[str]:
        return [*self.warnings, *(self.plan.notes if self.plan else ())]


def prepare_launch(
    recipe: Recipe,
    *,
    store: str | None = None,
    provider: str | None = None,
    prices: Path | None = None,
    optimize: Literal["cost", "time"] = "cost",
    smoke: bool = False,
    preempt_at: Sequence[int] = (),
    ranks: Sequence[int] = (),
    detach: bool = False,
    progress: Progress | None = None,
    advise: Progress | None = None,
    keep_failed_minutes: float = 0.0,
    group: str | None = None,
    times_steps: bool = False,
    whole: Train | None = None,
) -> LaunchPlan:
    """`advise` is told what the user should hear before the data is prepared, and not after.

    A trial gives the settings of the `whole` run that it stands for.
    """
    progress = progress or (lambda _: None)
    recipe = with_provider(resolved(recipe, store), LOCAL if smoke else provider)
    if smoke:
        recipe, preempt_at = smoke_test.cut_down(recipe), preempt_at or (smoke_test.KILL_AFTER_STEP,)
    check_drill(recipe, preempt_at, ranks)
    keep_s = keep_failed_s(keep_failed_minutes)
    progress("Checking the set-up")
    checks.enforce(recipe, store, "smoke" if smoke else "launch")
    for each in Providers().chosen(recipe.compute):
        each.warm()  # SkyPilot's server takes half a minute to start, which the work below hides.
    opened, prepared = open_store(store_url(store, recipe) or DEFAULT_STORE), None
    if not recipe.command:
        progress("Preparing the data")
        try:
            recipe = hub.pin(recipe)
            as_whole = recipe.changed("train", steps=whole.steps) if whole else recipe
            prepared = obtain(as_whole, opened, progress, advise or progress)
            check_placed(prepared)
        except OrchError as error:
            if smoke:
                raise type(error)(f"{error}\n{smoke_test.SUBSTITUTES}") from error
            raise
    recipe, derived = settle(recipe, prepared.info if prepared else None, whole)
    setup, about_model = decide_setup(recipe, prepared.info, smoke=smoke) if prepared else (USUAL_SETUP, [])
    now = opened.now()
    spec = RunSpec(
        recipe=recipe,
        created_at=now,
        orch_version=__version__,
        total_steps=total_steps(recipe, prepared.info) if prepared else None,
        data=prepared.info if prepared else None,
        derived=derived,
        setup=setup,
        optimize=optimize,
        deadline_at=checks.deadline_at(recipe, now),
        smoke=smoke,
        preempt_at=tuple(sorted(set(preempt_at))),
        ranks=tuple(ranks),
        keep_failed_s=keep_s,
        group=group,
        times_steps=times_steps,
    )
    warnings = ([*prepared.notes] if smoke else warnings_for(recipe, prepared)) if prepared else []
    progress("Planning")
    return planned(placed(LaunchPlan(spec, opened, prepared, warnings=[*warnings, *about_model])), prices, detach)


def placed(draft: LaunchPlan) -> LaunchPlan:
    """With what its providers' machines need: uploads for those elsewhere, and a thread count for this computer."""
    spec, recipe, capabilities, folders = draft.spec, draft.spec.recipe, capabilities_of(draft.spec.recipe), {}
    notes = [note] if (note := wandb_login.missing_login(recipe)) else []
    if recipe.workdir and os.path.isdir(recipe.workdir):
        files, about = workdir.for_command(recipe)
        folders["workdir"], notes = (Path(recipe.workdir), files), notes + about
    if "model" not in spec.uploads and (model := _model_folder(recipe)):
        if any(each.remote for each in capabilities):
            files, about = workdir.without_key_files(*model)
            folders["model"], notes = (model[0], files), notes + about
        elif not (spec.model_digest or recipe.command):
            spec = spec.replace(model_digest=model_digest(*model))
    if "adapter" not in spec.uploads and os.path.isdir(adapter := recipe.start.adapter or ""):
        folders["adapter"] = Path(adapter), [Path(adapter, name) for name in (adapters.CONFIG, adapters.WEIGHTS)]
    if "eval" not in spec.uploads and recipe.wants_evaluation and not recipe.command:
        if recipe.eval.tasks and not (spec.smoke or all(each.remote for each in capabilities)):
            require_extra("lm-eval", "lm_eval", "eval.tasks")
        order = order_for(recipe.eval, load_tokenizer(recipe))  # Also for a smoke test, which only reads the prompts.
        folders |= {} if spec.smoke else {"eval": order_folder(order)}
    if not (spec.threads or all(each.remote for each in capabilities)):
        spec = spec.replace(threads=int(os.environ.get("OMP_NUM_THREADS") or psutil.cpu_count(logical=False) or 1))
    return replace(draft, spec=spec, folders=folders, warnings=list(dict.fromkeys([*draft.warnings, *notes])))


def planned(draft: LaunchPlan, prices: Path | None, detach: bool) -> LaunchPlan:
    """With the options, and the budget, that the supervisor will work from."""
    spec, recipe = draft.spec, draft.spec.recipe
    providers = Providers().chosen(recipe.compute)
    offers = [
        offer
        for each, names in providers.items()
        if not each.capabilities.remote
        for offer in each.offers(names).offers
    ]
    free = [_unplanned(recipe, offer) for offer in offers]
    if not any(each.capabilities.remote for each in providers):
        return replace(draft, spec=spec.replace(candidates=tuple(free), budget_usd=recipe.limits.budget_usd))
    plan = None
    if work := spec.preparation:
        site, disk_gb = consult(draft.store, recipe).site, recipe.compute.disk_gb or cpu_machines.disk_gb(work)
        hosts = [
            offer for each, names in providers.items() for offer in each.cpu_offers(each.accounts(names).ready, disk_gb)
        ]
        rented: Sequence[Candidate] = cpu_machines.cpu_options(work, hosts, recipe.compute, site)
        default_budget_usd = cpu_machines.default_budget_usd(rented)
    else:
        plan = planner.plan(
            recipe,
            prices=prices,
            to_rent=True,
            store=draft.store,
            data=spec.data,
            optimize=spec.optimize,
            setup=spec.setup,
            derived=spec.derived or (),
        )
        site, rented, default_budget_usd = plan.site, plan.candidates, plan.default_budget_usd
    if all(
        candidate.offer.capabilities.owned for candidate in rented
    ):  # A cloud that comes to be on offer was not agreed to.
        own = tuple(name for each, names in providers.items() if each.capabilities.owned for name in names)
        spec = spec.replace(recipe=recipe.changed("compute", providers=own))
    spec = spec.replace(candidates=(*free, *rented))
    spec = spec.replace(
        budget_usd=recipe.limits.budget_usd or spec.budget_usd or (default_budget_usd if spec.billed else None),
        storage_usd_per_gb_month=site.storage_usd_per_gb_month,
        requests_usd_per_hour=site.requests_usd_per_hour,
    )
    checks.check_key_outlasts_script(draft.store, spec, detach=detach)
    sends = [
        line for each in providers for line in each.sends(spec, draft.store, detach and not spec.needs_this_computer)
    ]
    return replace(draft, spec=spec, plan=plan, sends=sends)


def check_drill(recipe: Recipe, preempt_at: Sequence[int], ranks: Sequence[int]) -> None:
    if (preempt_at or ranks) and any(each.remote for each in capabilities_of(recipe)):
        raise InputError("--preempt-at and --ranks are a fire drill for this computer. Add --provider local.")
    if max(ranks, default=0) > MAX_LOCAL_RANKS:
        raise InputError(f"--ranks takes at most {MAX_LOCAL_RANKS} processes.")


def keep_failed_s(minutes: float) -> float:
    if not 0 <= minutes <= MAX_KEPT_MINUTES:
        raise InputError(f"--keep-failed takes up to {MAX_KEPT_MINUTES} minutes, not {minutes:g}.")
    return minutes * 60


def _model_folder(recipe: Recipe) -> tuple[Path, list[Path]] | None:
    if not (recipe.model and os.path.isdir(recipe.model)):
        return None
    return Path(recipe.model), hub.model_files(Path(recipe.model), weights=not recipe.training.from_scratch)


def _unplanned(recipe: Recipe, offer: Offer) -> Candidate:
    train = recipe.train
    execution = ExecutionConfig(
        micro_batch_size=train.micro_batch_size,
        activation_checkpointing=bool(train.activation_checkpointing),
        precision=train.precision,
        zero_stage=(2 if train.offload else 0) if train.zero_stage is None else train.zero_stage,
        offload=bool(train.offload),
    )
    return Candidate(offer=offer, execution=execution)
