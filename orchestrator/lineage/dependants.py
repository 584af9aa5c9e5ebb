"""Which runs need another run's files, and the checks that keep those files from being deleted.

A new run marks each run that it needs, stores itself, and then looks for a deletion that is under way. A deletion takes
its lease and then looks for runs that need its target. So at least one of them sees the other.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from orchestrator.checkpoints.catalog import list_checkpoints
from orchestrator.checkpoints.manifest import Place
from orchestrator.messages.errors import InputError
from orchestrator.messages.units import some
from orchestrator.recipe.values import NAME, named_run
from orchestrator.runs import lease
from orchestrator.runs.journal import is_run, load_any_spec, load_state, run_names
from orchestrator.runs.records import codec, layout
from orchestrator.runs.records.identity import find_run_uid, find_spec
from orchestrator.runs.records.layout import RunKeys
from orchestrator.runs.records.locations import attempt_keys_in, key_of
from orchestrator.runs.records.spec import RunSpec
from orchestrator.storage.base import Store
from orchestrator.system.threads import in_parallel

_LONGEST_LINE = 50


class Dependency(NamedTuple):
    """Files of another run that a run reads."""

    run: str
    run_uid: str | None  # orch 0.1.0 noted none.
    step: int | None = None  # It is set if a checkpoint is needed.
    lasting: bool = True  # A base is needed for as long as the run is stored, and other input only until it is done.
    key: str | None = None  # It is set if the recipe names a place in that run's folder.

    def is_of(self, source: RunSpec, dependant: RunSpec) -> bool:
        """Returns whether `source` is the run that was meant, and not a later one of the same name."""
        if source.name != self.run or source.lost:
            return source.name == self.run
        return self.run_uid == source.run_uid if self.run_uid else source.created_at < dependant.created_at


def needs_of(store: Store, spec: RunSpec) -> Iterator[Dependency]:
    """Yields what the run reads of other runs in its store."""
    recipe, start = spec.recipe, spec.recipe.start
    if source := spec.job.source:
        yield Dependency(source.run, source.run_uid, source.step, lasting=False)
    parent, copied = parent_of(spec), [kind for kind in ("model", "adapter") if kind in spec.uploads]
    bases = {"model": recipe.model, "weights": start.weights, "adapter": start.adapter}
    for location in (location for kind, location in bases.items() if location and kind not in copied):
        if named := named_run(location):
            yield Dependency(named[0], parent.run_uid if parent and parent.run == named[0] else None, named[1])
        else:
            yield from _need_at(store, key_of(store, location), lasting=True)
    sources = recipe.data.sources if recipe.data else ()
    inputs = [recipe.tokenizer, *(path for source in sources for path in (source.path, source.eval_path))]
    keys = [key_of(store, location) for location in inputs if location]
    keys += [
        key
        for text in (recipe.command, recipe.setup, *recipe.env.values())
        for key in attempt_keys_in(store, text or "")
    ]
    for key in keys:
        yield from _need_at(store, key, lasting=False)


def _need_at(store: Store, key: str | None, *, lasting: bool) -> Iterator[Dependency]:
    if key and NAME.fullmatch(run := key.partition("/")[0]):
        place = Place.of(f"{key}/")
        with suppress(codec.NewerFormat):
            if place or key.startswith(RunKeys(run).attempts) or is_run(store, run):
                yield Dependency(run, find_run_uid(store, run), place.step if place else None, lasting, key)


def parent_of(spec: RunSpec) -> Dependency | None:
    named = named_run(spec.recipe.start.parent)
    return Dependency(named[0], spec.recipe.start.parent_id) if named else None


def note_needs(store: Store, spec: RunSpec) -> None:
    """Marks the runs that this one needs. Call it before the run is stored."""
    for run in {need.run for need in needs_of(store, spec)}:
        if is_run(store, run):
            store.put(RunKeys(run).dependants + spec.name, b"")


def check_sources(store: Store, spec: RunSpec, *, is_new: bool) -> None:
    """Raises InputError unless all that the run starts from is still the same, and is not being deleted.

    A stored run has its own copy of its data and of any upload, so it can do without their sources.
    """
    needs = [need for need in needs_of(store, spec) if is_new or need.lasting or need.key is None]
    if is_new and (parent := parent_of(spec)):
        needs.append(parent)
    for need in needs:
        if need.key and not need.lasting and not spec.job.runs_command:
            continue  # The data has been prepared, and only a repair reads it again.
        if problem := _what_is_gone(store, need, spec):
            advice = "Nothing was rented. Launch it again." if is_new else "Launch a new run with --name."
            raise InputError(f"{spec.name} starts from {need.run}, {problem}. {advice}")


def _what_is_gone(store: Store, need: Dependency, spec: RunSpec) -> str | None:
    if (holder := lease.holder(store, need.run, store.now())) and holder.deleting:
        return "which is being deleted"
    if need.key:
        is_there = not need.lasting or store.list(f"{need.key}/")
        return None if is_there else f"whose {need.key} has been deleted meanwhile"
    if not is_run(store, need.run):
        return "which has been deleted meanwhile"
    if not need.is_of(load_any_spec(store, need.run), spec):
        return "which has been deleted meanwhile. The run that now has that name is another"
    if need.step is not None and need.lasting:
        kept = [manifest for manifest in list_checkpoints(store, need.run) if manifest.step == need.step]
        if not kept:
            return f"which no longer has its checkpoint of step {need.step}"
        if not (any(each.milestone for each in kept) or load_state(store, need.run).finished):
            return f"which has been resumed meanwhile, and may remove its checkpoint of step {need.step}"
    return None


def check_unneeded(store: Store, run: str) -> None:
    """Reads every spec, since orch 0.1.0 left no mark for some kinds of need."""
    found = _dependants(store, run, run_names(store))
    if sweeps := sorted({spec.group for spec, _ in found if spec.group and not is_run(store, spec.name)}):
        raise InputError(
            f"{run} is needed by trials that the sweep {sweeps[0]} has yet to start. "
            f"Finish the sweep, or give it up with `orch delete {sweeps[0]} --sweep`."
        )
    if names := sorted({spec.name for spec, need in found if need.lasting}):
        raise InputError(
            f"{run} is needed by {some(names)}, which went on from it and cannot be resumed or evaluated without it. "
            "Delete those first."
        )
    if names := sorted({spec.name for spec, _ in found}):
        raise InputError(
            f"{run} is in use by {some(names)}. Wait until that has finished, or stop it with "
            f"`orch cancel {names[0]}` and remove it with `orch delete {names[0]}`."
        )


def check_checkpoints_may_go(store: Store, run: str) -> None:
    """Raises InputError if another run needs a checkpoint that more training would remove: any but a milestone."""
    prefix = RunKeys(run).dependants
    marked = [entry.key.removeprefix(prefix) for entry in store.list(prefix)]
    if needed := [(spec, need.step) for spec, need in _dependants(store, run, marked) if need.step is not None]:
        passing = {manifest.step for manifest in list_checkpoints(store, run) if not manifest.milestone}
        for spec, step in needed:
            if step in passing:
                wait = f"Wait for it, or stop it with `orch cancel {spec.name}`."
                raise InputError(
                    f"{spec.name} needs the checkpoint of step {step} of {run}, which more training would remove. "
                    + (wait if spec.job.source else f"Go on in a new run, with `model: run:{run}@{step}`.")
                )


def ancestors(store: Store, spec: RunSpec) -> list[str]:
    """Returns the runs that this one goes on from, nearest first, as far as they are still stored."""
    line: list[str] = []
    found: RunSpec | None = spec
    while found and (named := named_run(found.recipe.start.parent)) and len(line) < _LONGEST_LINE:
        line.append(f"{named[0]} at step {named[1]:,}")
        parent, need = find_spec(store, named[0]), parent_of(found)
        found = parent if parent and need and need.is_of(parent, found) else None
    return line


def _dependants(store: Store, run: str, candidates: list[str]) -> list[tuple[RunSpec, Dependency]]:
    source, marks = load_any_spec(store, run), {entry.key for entry in store.list(RunKeys(run).dependants)}

    def needs(name: str) -> list[tuple[RunSpec, Dependency]]:
        try:
            spec = find_spec(store, name)
        except codec.DamagedRecord:  # It cannot be resumed or evaluated any more.
            return []
        except codec.NewerFormat:
            if RunKeys(run).dependants + name in marks:
                raise
            return []
        found = [(spec, need) for need in needs_of(store, spec) if need.is_of(source, spec)] if spec else []
        return [(spec, need) for spec, need in found if need.lasting or not _is_done(store, spec)]

    names = [name for name in candidates if name != run and NAME.fullmatch(name)]
    planned = [(spec, need) for spec in _waiting_trials(store) for need in (*needs_of(store, spec), parent_of(spec))]
    found = [(spec, need) for spec, need in planned if need and need.is_of(source, spec)]
    return found + [each for of_one in in_parallel(needs, names) for each in of_one]


def _is_done(store: Store, spec: RunSpec) -> bool:
    """A stopped evaluation or server is never resumed, but any other stopped run may be."""
    state = load_state(store, spec.name, spec.run_uid)
    return state.finished and (bool(spec.job.source) or state.verdict == "succeeded")


def _waiting_trials(store: Store) -> Iterator[RunSpec]:
    """Yields the trials that a sweep has yet to finish, even a stopped one, since it can be continued."""
    for keys in map(layout.SweepKeys, store.folders(layout.SWEEPS)):
        charged = {keys.planned_folder + entry.key.removeprefix(keys.charges) for entry in store.list(keys.charges)}
        waiting = (entry.key for entry in store.list(keys.planned_folder) if entry.key not in charged)
        yield from filter(None, (codec.read_if_whole(store, key, RunSpec) for key in waiting))
