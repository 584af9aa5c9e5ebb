"""Make a stored run ready for another supervisor, with the changes that leave its checkpoints valid."""

from collections.abc import Sequence

from orchestrator import __version__
from orchestrator.data.preparation import repair_data
from orchestrator.defaults.training import settle, total_steps, unsettled
from orchestrator.launch import checks
from orchestrator.launch.create import upload
from orchestrator.launch.options import LaunchOptions
from orchestrator.launch.placement import local_threads
from orchestrator.launch.prepare import LaunchPlan, replan
from orchestrator.launch.uploads import digest_of_model_in_place, find_uploads
from orchestrator.lineage.dependants import check_checkpoints_may_go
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
from orchestrator.runs.people import this_person
from orchestrator.runs.records.identity import write_spec
from orchestrator.runs.records.layout import RunKeys
from orchestrator.runs.records.messages import find_cancel
from orchestrator.runs.records.migrations import with_former_defaults
from orchestrator.runs.records.spec import RunSpec
from orchestrator.runs.records.state import Event, RunState, UserAction
from orchestrator.runs.records.training_inputs import Derived
from orchestrator.runs.status import Status, read_status
from orchestrator.storage.base import Store
from orchestrator.supervisor import webhook
from orchestrator.supervisor.reconcile import reconcile

_NO_OPTIONS = LaunchOptions()


def resume_run(store: Store, run: str, sets: Sequence[str] = (), options: LaunchOptions = _NO_OPTIONS) -> list[Notice]:
    """Returns what the user should be told. Raises Supervised if the run has a supervisor already."""
    spec = load_spec(store, run)
    spec.check_known()
    with Lease(store, run) as held:  # Held only to find out that it can be: the work below may outlast it.
        reconcile(Journal(held), Providers())
        status = read_status(store, run)
    new, changes = _changed_spec(status, sets, options.provider)
    options.check(new.recipe)
    if options.preempt_at or options.ranks:
        ranks = tuple(options.ranks or spec.ranks[-1:])
        new = new.replace(preempt_at=tuple(options.preempt_at), ranks=ranks, drill_since=store.now())
    if options.keep_failed_minutes is not None:
        new = new.replace(keep_failed_s=options.keep_failed_s)
    state = status.state
    if state.verdict == "succeeded" and (new.total_steps or 0) <= state.step and not (new.job.runs_command and changes):
        return [Notice(f"{run} has finished. To train on, raise the steps: orch resume {run} --set train.steps=N")]
    stopped_early = state.verdict == "succeeded" and state.step < (spec.total_steps or 0)
    if stopped_early and spec.recipe.train.early_stop and "train.early_stop" not in changes:
        return [Notice(f"{run} has stopped improving. To train on: orch resume {run} --set train.early_stop=null")]
    if not state.finished and find_cancel(store, run):
        return [Notice(f"{run} is being cancelled, and that comes first. Resume it again afterwards.")]
    if new.budget_usd is not None and new.billed and not state.active and status.spent_usd >= new.budget_usd:
        raise InputError(f"{run} has spent {usd(status.spent_usd)}. Raise the budget with --set limits.budget_usd=N.")
    if state.finished:
        check_checkpoints_may_go(store, run)
    repairs = [*_about_secrets(new, state), *_repairs(store, new, state)]
    other_machines = any(MACHINE in affects(key) for key in changes)
    notes = [*repairs, *(Notice(f"Changed {difference}.") for difference in changes.values())]
    if other_machines or not state.active:
        new, warnings = _replanned(store, new, options, keeps_hosts=not other_machines)
        notes += warnings
    if other_machines and state.active:
        notes.append(Notice("The machine that is running stays as it is. That counts from the next one."))
    if spec.orch_version != __version__:
        notes.append(Notice(f"This run began under orch {spec.orch_version} and goes on under {__version__}."))
    _store(store, new.replace(orch_version=__version__), state, notes)
    remember_store(store, run)
    return notes


def _about_secrets(spec: RunSpec, state: RunState) -> list[Notice]:
    """A run whose machine is working needs a supervisor even without its secrets. The checks refuse any other."""
    missing = secrets.problems(spec.recipe) if state.active else ()
    notes = [
        webhook.check(spec.recipe),
        *(f"This supervisor could not start another machine. {each}" for each in missing),
    ]
    return [warning(note) for note in notes if note]


def _repairs(store: Store, spec: RunSpec, state: RunState) -> list[Notice]:
    try:
        repairs = repair_data(store, spec.recipe, spec.data, suspect=state.message) if spec.data else []
    except OrchError as error:
        if state.active:  # It needs a supervisor all the more.
            return [warning(str(error))]
        raise OrchError(f"{error} Nothing was rented.") from error
    return [Notice(text) for text in repairs]


def _changed_spec(status: Status, sets: Sequence[str], provider: str | None) -> tuple[RunSpec, dict[str, str]]:
    spec, state, run = status.spec, status.state, status.spec.name
    old = spec.recipe
    recipe, derived = _settled(spec, with_provider(override(old, sets), provider), sets)
    changes = differences(old, recipe)
    budget_given = recipe.limits.budget_usd and any(each.strip().startswith("limits.budget_usd") for each in sets)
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
    if refused:
        lines = "".join(f"\n  {text}" for text in refused.values())
        raise InputError(f"The checkpoints of {run} do not fit a change of:{lines}\nLaunch a new run with --name.")
    budget_usd = recipe.limits.budget_usd or spec.budget_usd
    busy = [key for key in changes if LIVE not in affects(key)]
    # A machine's allowance only ever grows.
    if (budget_usd or 0) < (spec.budget_usd or 0) and budget.is_overdrawn(
        Observation(spec.replace(budget_usd=budget_usd), state, status.at)
    ):
        busy.append("limits.budget_usd")
    if state.active and busy:
        raise InputError(
            f"A worker of {run} may still be running, with the old {', '.join(busy)}. "
            f"Stop it with `orch cancel {run}`, which saves first, then resume."
        )
    steps = total_steps(recipe, spec.data) if spec.data else None
    if steps is not None and steps < status.checkpoint_step:
        raise InputError(f"{run} is at step {status.checkpoint_step:,} already, past the {steps:,} asked for.")
    job = spec.job if spec.job.module else job_of(recipe)  # `--set command=` can add or remove a command.
    new = spec.replace(recipe=recipe, job=job, derived=derived, total_steps=steps, budget_usd=budget_usd)
    if any(key.startswith("eval.") for key in changes):
        new = new.replace(uploads={kind: prefix for kind, prefix in spec.uploads.items() if kind != "eval"})
    if "limits.deadline" in changes:
        new = new.replace(deadline_at=checks.deadline_at(recipe, status.at))
    return new, changes


def _settled(spec: RunSpec, recipe: Recipe, sets: Sequence[str]) -> tuple[Recipe, tuple[Derived, ...] | None]:
    """What was derived at the launch stays. A key that the user's `sets` leave unset is derived now."""
    if spec.derived is None:
        return with_former_defaults(recipe), None
    if not sets:
        return recipe, spec.derived
    kept = [each for each in spec.derived if value_of(recipe, each.key) == each.value]
    if recipe.train.evals_per_epoch != spec.recipe.train.evals_per_epoch:
        outdated = [each for each in kept if each.key == "train.eval_every_steps"]
        recipe, kept = unsettled(recipe, outdated), [each for each in kept if each not in outdated]
    recipe, derived = settle(recipe, spec.data)
    return recipe, (*kept, *derived)


def _replanned(
    store: Store, spec: RunSpec, options: LaunchOptions, *, keeps_hosts: bool
) -> tuple[RunSpec, list[Notice]]:
    """Returns the spec at today's prices, with the user's script uploaded as it is now, and any warnings."""
    recipe = spec.recipe
    checks.enforce(recipe, store.url, "resume")
    uploads = find_uploads(recipe, smoke=spec.smoke, stored=spec.uploads)
    # The planner would hold the whole job to the limits, and only a part is left. The supervisor holds that to them.
    again = replan(LaunchPlan(spec, store, warnings=uploads.warnings), recipe.without_limits(), options)
    places = {candidate.offer.place for candidate in again.spec.candidates}
    # A host that cannot be used now may be usable later.
    hosts = [candidate for candidate in spec.candidates if keeps_hosts and candidate.offer.capabilities.shared]
    new = again.spec.replace(
        recipe=recipe,
        candidates=(*again.spec.candidates, *(host for host in hosts if host.offer.place not in places)),
        budget_usd=spec.budget_usd,
        model_digest=spec.model_digest or (None if "model" in spec.uploads else digest_of_model_in_place(recipe)),
        threads=spec.threads or local_threads(recipe),
    )
    about_hosts = [note for note in again.notes if any(host.address in note for host in recipe.compute.hosts)]
    warnings = [warning(text) for text in dict.fromkeys([*again.warnings, *about_hosts])]
    return upload(LaunchPlan(new, store, folders=uploads.folders)), warnings


def _store(store: Store, spec: RunSpec, seen: RunState, notes: Sequence[Notice]) -> None:
    keys = RunKeys(spec.name)
    with Lease(store, spec.name) as held:
        journal = Journal(held)
        if (journal.state.run_uid, journal.state.seq) != (spec.run_uid, seen.seq):
            raise lease.Supervised(spec.name)
        if seen.finished:
            check_checkpoints_may_go(store, spec.name)
        write_spec(store, spec)
        event = Event(text=" ".join(map(str, notes)), act=UserAction(what="resumed", by=this_person(), at=store.now()))
        if seen.verdict:
            store.delete([keys.cancel])
            journal.record(event.replace(resumed=True, state="recovering" if seen.attempts else "pending"))
        else:
            journal.record(event)
