"""Which runs need another one's files. A run notes itself under each that it needs, so nobody reads every spec."""

from collections.abc import Iterator

from orchestrator.errors import InputError
from orchestrator.recipe.values import named_run
from orchestrator.runs.books.journal import is_run, load_any_spec
from orchestrator.runs.checkpoints import list_checkpoints
from orchestrator.runs.records import RunKeys, RunSpec, find_spec
from orchestrator.runs.store import Store
from orchestrator.units import some

_LONGEST_LINE = 50


def note_needs(store: Store, spec: RunSpec) -> None:
    """Before the run is stored."""
    for run in {run for run, _ in _needs(store, spec)}:
        if is_run(store, run):
            store.put(RunKeys(run).dependants + spec.name, b"")


def check_unneeded(store: Store, run: str) -> None:
    if names := sorted({spec.name for spec, _ in _dependants(store, run)}):
        raise InputError(
            f"{run} is needed by {some(names)}, which went on from it and cannot be resumed or evaluated without it. "
            "Delete those first."
        )


def check_checkpoints_may_go(store: Store, run: str) -> None:
    """More training would remove all but the milestones."""
    if needed := [(spec.name, step) for spec, step in _dependants(store, run) if step is not None]:
        passing = {manifest.step for manifest in list_checkpoints(store, run) if not manifest.milestone}
        for name, step in needed:
            if step in passing:
                raise InputError(
                    f"{name} needs the checkpoint of step {step} of {run}, which more training would remove. "
                    f"Go on in a new run, with `model: run:{run}@{step}`."
                )


def ancestors(store: Store, spec: RunSpec) -> list[str]:
    """Nearest first, as far as they are still stored."""
    line: list[str] = []
    found: RunSpec | None = spec
    while found and (named := named_run(found.recipe.start.parent)) and len(line) < _LONGEST_LINE:
        line.append(f"{named[0]} at step {named[1]:,}")
        parent = find_spec(store, named[0])
        found = parent if parent and parent.created_at < found.created_at else None  # Or the name is another run's.
    return line


def _needs(store: Store, spec: RunSpec) -> Iterator[tuple[str, int | None]]:
    """Each run, with the step if it is a checkpoint that is needed."""
    start = spec.recipe.start
    for location in filter(
        None, (spec.recipe.model, start.weights, None if "adapter" in spec.uploads else start.adapter)
    ):
        if named := named_run(location):
            yield named
        elif location.startswith(root := f"{store.url}/"):
            yield location.removeprefix(root).partition("/")[0], None


def _dependants(store: Store, run: str) -> Iterator[tuple[RunSpec, int | None]]:
    prefix = RunKeys(run).dependants
    for name in (entry.key.removeprefix(prefix) for entry in store.list(prefix)):
        if not name.startswith(".") and is_run(store, name):
            spec = load_any_spec(store, name)
            yield from ((spec, step) for needed, step in _needs(store, spec) if needed == run)
