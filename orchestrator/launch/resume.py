"""Makes a stored run ready for a new supervisor, applying only changes that leave its checkpoints valid."""

import math
from collections.abc import Collection, Sequence

from orchestrator import __version__
from orchestrator.data.preparation import repair_data
from orchestrator.defaults.training import (
    derive_settings,
    total_steps,
    with_adapters_as_begun,
    without_derived_settings,
)
from orchestrator.launch import checks, extension
from orchestrator.launch.create import upload
from orchestrator.launch.options import LaunchOptions
from orchestrator.launch.placement import local_threads
from orchestrator.launch.prepare import LaunchPlan, replan
from orchestrator.launch.rewards import reward_files
from orchestrator.launch.uploads import digest_of_model_in_place, find_uploads
from orchestrator.lineage.dependants import check_checkpoints_unneeded
from orchestrator.lineage.results import is_same_base
from orchestrator.messages.errors import InputError, OrchError
from orchestrator.messages.notices import Notice, warning
from orchestrator.messages.units import usd
from orchestrator.policy import budget
from orchestrator.policy.observation import Observation
from orchestrator.providers import secrets
from orchestrator.providers.registry import Providers, capabilities_of, with_provider
from orchestrator.recipe.keys import affects, differences, value_of
from orchestrator.recipe.load import override
from orchestrator.recipe.schema import Recipe
from orchestrator.recipe.tags import DATA, LIVE, MACHINE, WEIGHTS
from orchestrator.runs import lease
from orchestrator.runs.jobs.kinds import job_of
from orchestrator.runs.journal import Journal, load_spec
from orchestrator.runs.lease import Lease
from orchestrator.runs.locate import remember_store
from orchestrator.runs.people import current_user
from orchestrator.runs.records.identity import write_spec
from orchestrator.runs.records.layout import RunKeys
from orchestrator.runs.records.messages import find_cancel
from orchestrator.runs.records.migrations import with_former_defaults
from orchestrator.runs.records.offers import KUBERNETES, LOCAL, SLURM
from orchestrator.runs.records.spec import RunSpec
from orchestrator.runs.records.state import Event, RunState, UserAction
from orchestrator.runs.records.training_inputs import DerivedSetting
from orchestrator.runs.repeat import how_to_train_on
from orchestrator.runs.status import Status, read_status
from orchestrator.storage.base import Store
from orchestrator.supervisor import webhook
from orchestrator.supervisor.reconcile import reconcile

_NO_OPTIONS = LaunchOptions()


def resume_run(store: Store, run: str, sets: Sequence[str] = (), options: LaunchOptions = _NO_OPTIONS) -> list[Notice]:
    """Stores the changed spec and records the resume. Returns the notices to show to the user.

    Raises Supervised if the run already has a supervisor.
    """
    spec = load_spec(store, run)
    spec.check_known()
    # The lease is released again at once, since the work below may outlast it. `_store_resume` takes it again.
    with Lease(store, run) as run_lease:
        reconcile(Journal(run_lease), Providers())
        status = read_status(store, run)
    new_spec, changes = _apply_changes(status, sets, options.provider)
    options.check(new_spec.recipe)
    if options.preempt_at or options.ranks:
        ranks = tuple(options.ranks or spec.ranks[-1:])
        new_spec = new_spec.replace(preempt_at=tuple(options.preempt_at), ranks=ranks, drill_since=store.now())
    if options.keep_failed_minutes is not None:
        new_spec = new_spec.replace(keep_failed_s=options.keep_failed_s)
    state, cooldown = status.state, extension.cooldown_to_give_up(store, spec, new_spec)
    if state.verdict == "succeeded" and not cooldown and (finished := _why_finished(status, new_spec, changes)):
        return [Notice(finished)]
    if cooldown and state.active:
        raise InputError(f"{run} is cooling down. Stop it with `orch cancel {run}`, which saves first, then resume.")
    if state.finished and new_spec.recipe.train.has_auto_steps and (new_spec.deadline_at or math.inf) <= status.at:
        raise InputError(f"The deadline of {run} has passed. Give another with --set limits.deadline=TIME.")
    if not state.finished and find_cancel(store, run):
        return [Notice(f"{run} is being cancelled, and that comes first. Resume it again afterwards.")]
    if (
        new_spec.budget_usd is not None
        and new_spec.billed
        and not state.active
        and status.spent_usd >= new_spec.budget_usd
    ):
        raise InputError(f"{run} has spent {usd(status.spent_usd)}. Raise the budget with --set limits.budget_usd=N.")
    if state.finished:
        check_checkpoints_unneeded(store, run)
    repairs = [*_secret_warnings(new_spec, state), *_repair_data(store, new_spec, state)]
    changes_machines = any(MACHINE in affects(key) for key in changes)
    notices = [*repairs, *(Notice(f"Changed {difference}.") for difference in changes.values())]
    if "limits.budget_usd" in changes:
        new_spec = extension.with_expected_steps(status, new_spec)
    if changes_machines or not state.active:
        new_spec, warnings = _replan_and_upload(store, new_spec, options, keeps_hosts=not changes_machines)
        notices += warnings
    redone_after = None
    if cooldown and (longer := extension.extended(store, status, new_spec, cooldown)):
        new_spec, redone_after = longer, cooldown.after_step
        notices.append(Notice(f"It goes on at the full rate from step {redone_after:,}, where its cooldown began."))
    if changes_machines and state.active:
        notices.append(Notice("The machine that is running stays as it is. That counts from the next one."))
    if spec.orch_version != __version__:
        notices.append(Notice(f"This run began under orch {spec.orch_version} and goes on under {__version__}."))
    _store_resume(store, new_spec.replace(orch_version=__version__), state, notices, redone_after)
    remember_store(store, run)
    return notices


def _why_finished(status: Status, new_spec: RunSpec, changes: Collection[str]) -> str | None:
    """Returns what to tell the user if the changes leave a run that has succeeded with nothing to do."""
    spec, run, step = status.spec, status.spec.name, status.state.step
    if status.cooldown.last_step == step and new_spec.recipe.train.cools_down:
        return f"{run} has finished. To train on: orch resume {run} {how_to_train_on(status)}"
    if (new_spec.total_steps or 0) <= step and not (new_spec.job.runs_command and changes):
        return f"{run} has finished. To train on, raise the steps: orch resume {run} --set train.steps=N"
    if step < (spec.total_steps or 0) and spec.recipe.train.early_stop and "train.early_stop" not in changes:
        return f"{run} has stopped improving. To train on: orch resume {run} --set train.early_stop=null"
    return None


def needs_consent(status: Status, provider: str | None, budget_usd: float | None) -> bool:
    """Returns whether resuming a run with this provider and budget could spend more than the user agreed to."""
    spec = status.spec
    recipe = with_provider(spec.recipe, provider or (LOCAL if spec.local else None))
    if not ((spec.billed and not provider) or any(capabilities.billed for capabilities in capabilities_of(recipe))):
        return False
    if not spec.billed:
        return bool(budget_usd)  # Without a budget, resuming refuses and says how to set one.
    return status.state.finished or (budget_usd or 0) > (spec.budget_usd or 0)


def _secret_warnings(spec: RunSpec, state: RunState) -> list[Notice]:
    """Returns warnings about the webhook and about secrets that are missing on this computer.

    A run with a working machine needs a supervisor even without its secrets. The launch's checks refuse any other run.
    """
    missing = secrets.secret_problems(spec.recipe) if state.active else ()
    notes = [
        webhook.check(spec.recipe),
        *(f"This supervisor could not start another machine. {problem}" for problem in missing),
    ]
    return [warning(note) for note in notes if note]


def _repair_data(store: Store, spec: RunSpec, state: RunState) -> list[Notice]:
    """Repairs the run's prepared data if it is damaged, and returns notices of what was done."""
    try:
        repairs = repair_data(store, spec.recipe, spec.data, suspect=state.message) if spec.data else []
    except OrchError as error:
        if state.active:  # A run with a working machine needs a supervisor even if its data is damaged.
            return [warning(str(error))]
        raise OrchError(f"{error} Nothing was rented.") from error
    return [Notice(text) for text in repairs]


def _apply_changes(status: Status, sets: Sequence[str], provider: str | None) -> tuple[RunSpec, dict[str, str]]:
    """Returns the spec with the user's changes, and a description of each by key.

    Raises InputError if one is unsafe.
    """
    spec, state, run = status.spec, status.state, status.spec.name
    old = with_adapters_as_begun(spec.recipe)
    recipe, derived = _with_derived_settings(spec, with_provider(override(old, sets), provider), sets)
    changes = differences(old, recipe)
    budget_given = recipe.limits.budget_usd and any(setting.strip().startswith("limits.budget_usd") for setting in sets)
    if not (spec.billed or budget_given) and any(capabilities.billed for capabilities in capabilities_of(recipe)):
        raise InputError(
            f"{run} was launched where it costs nothing, so no budget was agreed for it. "
            "To go on where it costs money, add --set limits.budget_usd=N."
        )
    refused = {key: text for key, text in changes.items() if affects(key) & (WEIGHTS | DATA)}
    if spec.model_digest and "model" not in spec.uploads:  # A folder may move, but its files may not change.
        if is_same_base(spec, recipe.model):
            refused.pop("model", None)
        elif "model" not in refused:
            refused["model"] = f"the files in {recipe.model}; if the folder has moved, say where with --set model=DIR"
    if "grpo.reward" in changes:
        if old.training.objective.keeps_columns != recipe.training.objective.keeps_columns:
            refused["grpo.reward"] = "grpo.reward, since prepared data has the rows' columns only for a function"
        elif recipe.grpo.functions:
            reward_files(recipe)  # The earlier upload would not hold these functions.
    if refused:
        lines = "".join(f"\n  {text}" for text in refused.values())
        raise InputError(f"The checkpoints of {run} do not fit a change of:{lines}\nLaunch a new run with --name.")
    budget_usd = recipe.limits.budget_usd or spec.budget_usd
    needs_stop = [key for key in changes if LIVE not in affects(key)]
    # A machine's allowance is never shortened, so a budget below what machines were promised needs a stop first.
    if (budget_usd or 0) < (spec.budget_usd or 0) and budget.is_overdrawn(
        Observation(spec.replace(budget_usd=budget_usd), state, status.at)
    ):
        needs_stop.append("limits.budget_usd")
    if state.active and needs_stop:
        raise InputError(
            f"A worker of {run} may still be running, with the old {', '.join(needs_stop)}. "
            f"Stop it with `orch cancel {run}`, which saves first, then resume."
        )
    steps = total_steps(recipe, spec.data) if spec.data else None
    if steps is not None and steps < status.checkpoint_step:
        raise InputError(f"{run} is at step {status.checkpoint_step:,} already, past the {steps:,} asked for.")
    job = spec.job if spec.job.module else job_of(recipe)  # `--set command=` can add or remove a command.
    new_spec = spec.replace(recipe=recipe, job=job, derived=derived, total_steps=steps, budget_usd=budget_usd)
    if any(key.startswith("eval.") for key in changes):
        new_spec = new_spec.replace(uploads={kind: prefix for kind, prefix in spec.uploads.items() if kind != "eval"})
    # A duration counts from now, so giving the same one again moves the deadline too.
    if any(setting.strip().startswith("limits.deadline") for setting in sets) or "limits.deadline" in changes:
        new_spec = new_spec.replace(deadline_at=checks.deadline_at(recipe, status.at))
    return new_spec, changes


def _with_derived_settings(
    spec: RunSpec, recipe: Recipe, sets: Sequence[str]
) -> tuple[Recipe, tuple[DerivedSetting, ...] | None]:
    """Returns the recipe with its derived settings filled in, and the list of those settings.

    A setting that was derived at the launch keeps its value. A key that the user's `sets` unset is derived again.
    """
    if spec.derived is None:
        return with_former_defaults(recipe), None
    if not sets:
        return recipe, spec.derived
    kept = [setting for setting in spec.derived if value_of(recipe, setting.key) == setting.value]
    if recipe.train.evals_per_epoch != spec.recipe.train.evals_per_epoch:
        outdated = [setting for setting in kept if setting.key == "train.eval_every_steps"]
        recipe, kept = (
            without_derived_settings(recipe, outdated),
            [setting for setting in kept if setting not in outdated],
        )
    recipe, derived = derive_settings(recipe, spec.data)
    return recipe, (*kept, *derived)


def _replan_and_upload(
    store: Store, spec: RunSpec, options: LaunchOptions, *, keeps_hosts: bool
) -> tuple[RunSpec, list[Notice]]:
    """Returns the spec at today's prices, with the user's script uploaded as it is now, and any warnings."""
    recipe = spec.recipe
    checks.enforce(recipe, store.url, "resume")
    uploads = find_uploads(recipe, smoke=spec.smoke, stored=spec.uploads)
    # The planner would apply the limits to the whole job, of which only a part is left. The supervisor enforces them.
    new_plan = replan(LaunchPlan(spec, store, warnings=uploads.warnings), recipe.without_limits(), options)
    places = {candidate.offer.place for candidate in new_plan.spec.candidates}
    # A host that cannot be used now may be usable later.
    hosts = [candidate for candidate in spec.candidates if keeps_hosts and candidate.offer.capabilities.shared]
    new_spec = new_plan.spec.replace(
        recipe=recipe,
        candidates=(*new_plan.spec.candidates, *(host for host in hosts if host.offer.place not in places)),
        budget_usd=spec.budget_usd,
        model_digest=spec.model_digest or (None if "model" in spec.uploads else digest_of_model_in_place(recipe)),
        threads=spec.threads or local_threads(recipe),
    )
    own_places = [*(host.address for host in recipe.compute.hosts), SLURM, KUBERNETES]
    host_notes = [note for note in new_plan.notes if any(place in note for place in own_places)]
    warnings = [warning(text) for text in dict.fromkeys([*new_plan.warnings, *host_notes])]
    return upload(LaunchPlan(new_spec, store, folders=uploads.folders)), warnings


def _store_resume(
    store: Store, spec: RunSpec, seen: RunState, notices: Sequence[Notice], redone_after: int | None
) -> None:
    """Writes the spec and records the resume. Raises Supervised if the run's journal has changed since `seen`.

    `redone_after` is the step that the run goes back to, if it gives up its cooldown.
    """
    keys = RunKeys(spec.name)
    with Lease(store, spec.name) as run_lease:
        journal = Journal(run_lease)
        if (journal.state.run_uid, journal.state.seq) != (spec.run_uid, seen.seq):
            raise lease.AlreadySupervised(spec.name)
        if seen.finished or redone_after:
            check_checkpoints_unneeded(store, spec.name, redone_after)
        write_spec(store, spec)
        act = UserAction(what="resumed", by=current_user(), at=store.now())
        event = Event(text=" ".join(map(str, notices)), act=act, checkpoint_step=redone_after)
        if seen.verdict:
            store.delete([keys.cancel])
            journal.record(event.replace(resumed=True, state="recovering" if seen.attempts else "pending"))
        else:
            journal.record(event)
