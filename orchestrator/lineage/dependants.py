"""Which runs need another run's files, and the checks that keep those files from being deleted.

A new run marks each run that it needs, stores itself, and then looks for a deletion that is under way. A deletion takes
its lease and then looks for runs that need its target. So at least one of them sees the other.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from orchestrator.checkpoints.catalog import list_checkpoints
from orchestrator.checkpoints.manifest import CheckpointLocation
from orchestrator.messages.errors import InputError
from orchestrator.messages.units import list_some
from orchestrator.recipe.values import NAME, parse_run_location
from orchestrator.runs import lease
from orchestrator.runs.journal import is_run, load_any_spec, load_state, run_names
from orchestrator.runs.records import codec, layout
from orchestrator.runs.records.identity import find_run_uid, find_spec
from orchestrator.runs.records.layout import RunKeys
from orchestrator.runs.records.locations import attempt_keys_in, key_of
from orchestrator.runs.records.spec import RunSpec
from orchestrator.storage.base import Store
from orchestrator.system.threads import in_parallel

_MAX_ANCESTORS = 50


class Dependency(NamedTuple):
    """Files of another run that a run reads."""

    run: str
    run_uid: str | None  # The first release recorded no run UID.
    step: int | None = None  # The step is set if a checkpoint is needed.
    # A lasting dependency, such as a base model, holds while the dependant is stored. Any other holds only until the
    # dependant is done.
    lasting: bool = True
    key: str | None = None  # The key is set if the recipe names a place in the other run's folder.
    trains: bool = False  # The files are read in every attempt, although the dependency is not lasting.

    def refers_to(self, source: RunSpec, dependant: RunSpec) -> bool:
        """Returns whether `source` is the run that was meant, and not a later one of the same name."""
        if source.name != self.run or source.lost:
            return source.name == self.run
        return self.run_uid == source.run_uid if self.run_uid else source.created_at < dependant.created_at


def dependencies_of(store: Store, spec: RunSpec) -> Iterator[Dependency]:
    """Yields the run's dependencies on other runs in its store."""
    recipe, start = spec.recipe, spec.recipe.start
    if source := spec.job.source:
        yield Dependency(source.run, source.run_uid, source.step, lasting=False)
    if spec.teacher:  # The result is whole without its teacher.
        yield from (needed._replace(lasting=False, trains=True) for needed in dependencies_of(store, spec.teacher))
    parent, uploaded = parent_of(spec), [kind for kind in ("model", "adapter") if kind in spec.uploads]
    bases = {"model": recipe.model, "weights": start.weights, "adapter": start.adapter}
    for location in (location for kind, location in bases.items() if location and kind not in uploaded):
        if named := parse_run_location(location):
            yield Dependency(named[0], parent.run_uid if parent and parent.run == named[0] else None, named[1])
        else:
            yield from _dependency_at(store, key_of(store, location), lasting=True)
    sources = recipe.data.sources if recipe.data else ()
    inputs = [recipe.tokenizer, *(path for source in sources for path in (source.path, source.eval_path))]
    keys = [key_of(store, location) for location in inputs if location]
    keys += [
        key
        for text in (recipe.command, recipe.setup, *recipe.env.values())
        for key in attempt_keys_in(store, text or "")
    ]
    for key in keys:
        yield from _dependency_at(store, key, lasting=False)


def _dependency_at(store: Store, key: str | None, *, lasting: bool) -> Iterator[Dependency]:
    """Yields the dependency on the run in whose folder a key of the store lies, if there is such a run."""
    if key and NAME.fullmatch(run := key.partition("/")[0]):
        place = CheckpointLocation.of(f"{key}/")
        with suppress(codec.NewerFormat):
            if place or key.startswith(RunKeys(run).attempts) or is_run(store, run):
                yield Dependency(run, find_run_uid(store, run), place.step if place else None, lasting, key)


def parent_of(spec: RunSpec) -> Dependency | None:
    """Returns the run whose result this run was started from, if any."""
    named = parse_run_location(spec.recipe.start.parent)
    return Dependency(named[0], spec.recipe.start.parent_id) if named else None


def mark_dependencies(store: Store, spec: RunSpec) -> None:
    """Leaves a mark in the folder of each run that this run depends on. Call it before this run is stored."""
    for run in {dependency.run for dependency in dependencies_of(store, spec)}:
        if is_run(store, run):
            store.put(RunKeys(run).dependants + spec.name, b"")


def check_sources(store: Store, spec: RunSpec, *, is_new: bool) -> None:
    """Raises InputError unless all that the run starts from is still the same, and is not being deleted.

    A stored run has its own copy of its data and of any upload, so it does not need the runs that those came from.
    """
    dependencies = [
        dependency
        for dependency in dependencies_of(store, spec)
        if is_new or dependency.lasting or dependency.trains or dependency.key is None
    ]
    if is_new and (parent := parent_of(spec)):
        dependencies.append(parent)
    for dependency in dependencies:
        if dependency.key and not (dependency.lasting or dependency.trains or spec.job.runs_command):
            continue  # The data has already been prepared, and only a repair reads its source again.
        if problem := _why_unavailable(store, dependency, spec):
            advice = "Nothing was rented. Launch it again." if is_new else "Launch a new run with --name."
            raise InputError(f"{spec.name} starts from {dependency.run}, {problem}. {advice}")


def _why_unavailable(store: Store, dependency: Dependency, spec: RunSpec) -> str | None:
    """Returns why a dependency is not available, as a clause that follows the run's name, or None if it is."""
    if (holder := lease.holder(store, dependency.run, store.now())) and holder.deleting:
        return "which is being deleted"
    if dependency.key:
        exists = not (dependency.lasting or dependency.trains) or store.list(f"{dependency.key}/")
        return None if exists else f"whose {dependency.key} has been deleted meanwhile"
    if not is_run(store, dependency.run):
        return "which has been deleted meanwhile"
    if not dependency.refers_to(load_any_spec(store, dependency.run), spec):
        return "which has been deleted meanwhile. The run that now has that name is another"
    if dependency.step is not None and (dependency.lasting or dependency.trains):
        kept = [manifest for manifest in list_checkpoints(store, dependency.run) if manifest.step == dependency.step]
        if not kept:
            return f"which no longer has its checkpoint of step {dependency.step}"
        if not (any(manifest.milestone for manifest in kept) or load_state(store, dependency.run).finished):
            return f"which has been resumed meanwhile, and may remove its checkpoint of step {dependency.step}"
    return None


def check_unneeded(store: Store, run: str) -> None:
    """Raises InputError if another run or a sweep depends on this run.

    It reads every run's spec, since the first release left no mark for some kinds of dependency.
    """
    dependants = _dependants(store, run, run_names(store))
    if sweeps := sorted({spec.group for spec, _ in dependants if spec.group and not is_run(store, spec.name)}):
        raise InputError(
            f"{run} is needed by trials that the sweep {sweeps[0]} has yet to start. "
            f"Finish the sweep, or give it up with `orch delete {sweeps[0]} --sweep`."
        )
    if names := sorted({spec.name for spec, dependency in dependants if dependency.lasting}):
        raise InputError(
            f"{run} is needed by {list_some(names)}, which went on from it "
            "and cannot be resumed or evaluated without it. "
            "Delete those first."
        )
    if names := sorted({spec.name for spec, _ in dependants}):
        raise InputError(
            f"{run} is in use by {list_some(names)}. Wait until that has finished, or stop it with "
            f"`orch cancel {names[0]}` and remove it with `orch delete {names[0]}`."
        )


def check_checkpoints_unneeded(store: Store, run: str, redone_after: int | None = None) -> None:
    """Raises InputError if another run needs a checkpoint that more training would remove.

    Only milestones stay, and not even those past the step `redone_after`, from which the run would train again.
    """
    prefix = RunKeys(run).dependants
    marked = [entry.key.removeprefix(prefix) for entry in store.list(prefix)]
    if needed := [
        (spec, dependency.step) for spec, dependency in _dependants(store, run, marked) if dependency.step is not None
    ]:
        removable_steps = {
            manifest.step
            for manifest in list_checkpoints(store, run)
            if not manifest.milestone or manifest.step > (redone_after or manifest.step)
        }
        for spec, step in needed:
            if step in removable_steps:
                wait = f"Wait for it, or stop it with `orch cancel {spec.name}`."
                raise InputError(
                    f"{spec.name} needs the checkpoint of step {step} of {run}, which more training would remove. "
                    + (wait if spec.job.source else f"Go on in a new run, with `model: run:{run}@{step}`.")
                )


def ancestors(store: Store, spec: RunSpec) -> list[str]:
    """Describes the runs that this run descends from, nearest first, as far back as they are still stored."""
    descriptions: list[str] = []
    current: RunSpec | None = spec
    while current and (named := parse_run_location(current.recipe.start.parent)) and len(descriptions) < _MAX_ANCESTORS:
        descriptions.append(f"{named[0]} at step {named[1]:,}")
        parent, dependency = find_spec(store, named[0]), parent_of(current)
        current = parent if parent and dependency and dependency.refers_to(parent, current) else None
    return descriptions


def _dependants(store: Store, run: str, runs_to_read: list[str]) -> list[tuple[RunSpec, Dependency]]:
    """Returns the dependencies on `run` that still hold, among `runs_to_read` and the unfinished trials of sweeps."""
    source, marks = load_any_spec(store, run), {entry.key for entry in store.list(RunKeys(run).dependants)}

    def dependencies_on_source(name: str) -> list[tuple[RunSpec, Dependency]]:
        try:
            spec = find_spec(store, name)
        except codec.DamagedRecord:  # A run with a damaged spec cannot be resumed or evaluated, so it needs nothing.
            return []
        except codec.NewerFormat:
            if RunKeys(run).dependants + name in marks:
                raise
            return []
        matching = (
            [(spec, dependency) for dependency in dependencies_of(store, spec) if dependency.refers_to(source, spec)]
            if spec
            else []
        )
        return [(spec, dependency) for spec, dependency in matching if dependency.lasting or not _is_done(store, spec)]

    names = [name for name in runs_to_read if name != run and NAME.fullmatch(name)]
    planned = [
        (spec, dependency)
        for spec in _waiting_trials(store)
        for dependency in (*dependencies_of(store, spec), parent_of(spec))
    ]
    of_trials = [
        (spec, dependency) for spec, dependency in planned if dependency and dependency.refers_to(source, spec)
    ]
    return of_trials + [pair for pairs in in_parallel(dependencies_on_source, names) for pair in pairs]


def _is_done(store: Store, spec: RunSpec) -> bool:
    """Returns whether a run will never read its inputs again.

    A stopped evaluation or server is never resumed, but any other stopped run may be.
    """
    state = load_state(store, spec.name, spec.run_uid)
    return state.finished and (bool(spec.job.source) or state.verdict == "succeeded")


def _waiting_trials(store: Store) -> Iterator[RunSpec]:
    """Yields the specs of the trials that sweeps have yet to finish. A stopped sweep counts, since it can continue."""
    for keys in map(layout.SweepKeys, store.folders(layout.SWEEPS)):
        charged = {keys.planned_folder + entry.key.removeprefix(keys.charges) for entry in store.list(keys.charges)}
        waiting = (entry.key for entry in store.list(keys.planned_folder) if entry.key not in charged)
        yield from filter(None, (codec.read_if_intact(store, key, RunSpec) for key in waiting))
