"""Finds a run's result in the store, and checks that the base model which the run was trained from is unchanged."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from orchestrator.checkpoints.catalog import choose_checkpoint
from orchestrator.files import bucket
from orchestrator.messages.errors import InputError, OrchError
from orchestrator.models.files import needed_paths
from orchestrator.models.pinning import defining_files, has_bucket_revision
from orchestrator.runs.jobs.base import ResultKind
from orchestrator.runs.journal import load_spec, load_state
from orchestrator.runs.records.layout import RunKeys
from orchestrator.runs.records.locations import RESULT_FOLDER, key_of
from orchestrator.runs.records.spec import RunSpec
from orchestrator.runs.records.state import RunState
from orchestrator.storage.base import Store
from orchestrator.storage.folder_sync import CHECKSUMS, content_digest


class RunResult(NamedTuple):
    """A run's model at one step."""

    spec: RunSpec
    step: int
    # This is the store prefix of the delivered output. If it is None, a checkpoint has to be converted.
    folder: str | None


def find_result(store: Store, run: str, step: int | None = None) -> RunResult:
    """Returns the run's model at `step`. By default that is the final model, or else the latest checkpoint."""
    spec, state = load_spec(store, run), load_state(store, run)
    attempts = state.attempts
    spec.check_known()
    if spec.job.result is not ResultKind.MODEL:
        raise InputError(f"{run} ran a command of your own, so orch does not know its model. Use `orch export {run}`.")
    for attempt in reversed(attempts if step is not None else attempts[-1:]):
        prefix = RunKeys(run).attempt(attempt.id).output
        # Some outputs of the first release were faulty, so its runs are always converted from a checkpoint.
        is_match = attempt.ended == "succeeded" and step in (None, attempt.result_step) and not spec.setup.first_release
        if is_match and any(entry.key == prefix + CHECKSUMS for entry in store.list(prefix)):
            return RunResult(spec, attempt.result_step, prefix)
    step = best_result_step(state) if step is None else step
    return RunResult(spec, choose_checkpoint(store, run, step).step, None)


def best_result_step(state: RunState) -> int | None:
    """Returns the delivered step if the run delivered an earlier step than its last, such as its best.

    No later checkpoint may stand in for such a result.
    """
    return state.result_step if state.result_step != state.step else None


def check_usable(store: Store, result: RunResult) -> None:
    """Raises InputError unless the result is a real model that will still be stored once a machine has been rented."""
    run, step = result.spec.name, result.step
    if result.spec.smoke:
        raise InputError(f"{run} was a smoke test, with random weights. Use a real run.")
    if not (result.folder or load_state(store, run).finished or choose_checkpoint(store, run, step).milestone):
        raise InputError(
            f"{run} is still going, and may remove its checkpoint of step {step}. "
            "Wait for it, cancel it, or name a step that its checkpoint.keep_every_steps keeps."
        )


def location_of(store: Store, prefix: str) -> str:
    return f"{store.url}/{prefix}".removesuffix("/")


def base_location(store: Store, spec: RunSpec) -> str:
    """Returns where the run's base model is. An uploaded copy is preferred, since any computer can read it."""
    return location_of(store, spec.uploads["model"]) if "model" in spec.uploads else str(spec.recipe.model)


def model_digest(folder: Path, files: Sequence[Path]) -> str:
    """Returns a digest of the files that define the model, ignoring any others among `files`."""
    return content_digest(folder, [folder / name for name in defining_files(file.name for file in files)])


def is_same_base(spec: RunSpec, location: str | None) -> bool:
    """Returns whether a folder holds the model that a local run has read in place."""
    if not (location and (folder := Path(location)).is_dir()):
        return False
    files = needed_paths(folder, not spec.recipe.training.from_scratch)
    if model_digest(folder, files) == spec.model_digest:
        return True
    # The first release hashed every small file. Its digest still matches if unrelated files were only added since.
    defining = defining_files(file.name for file in files)
    earlier = [file for file in files if file.name in defining or file.stat().st_mtime <= spec.created_at]
    return any(content_digest(folder, file_set) == spec.model_digest for file_set in {tuple(earlier), tuple(files)})


def check_bucket_base_unchanged(store: Store, spec: RunSpec) -> None:
    """Raises OrchError if the run's base model in a bucket has changed since the launch.

    A result in this store is exempt, since it is never written again and is checked against its own sums.
    """
    model, revision = str(spec.recipe.model), spec.recipe.revision
    if "model" in spec.uploads or not (revision and bucket.in_bucket(model)) or is_result(store, model):
        return
    if not has_bucket_revision(model, revision, spec.created_at):
        raise OrchError(f"{model} has changed since {spec.name} was launched. Put it back.")


def is_result(store: Store, location: str) -> bool:
    """Returns whether a folder in a bucket is the output of an attempt in this store."""
    key = location.removeprefix(f"{store.url}/")
    return bool(RESULT_FOLDER.fullmatch(key)) and CHECKSUMS in bucket.model_entries(location)


def check_local_base_unchanged(spec: RunSpec) -> None:
    """Raises OrchError if the folder that a local run read in place, as its base model, has changed since."""
    if not spec.model_digest or "model" in spec.uploads:
        return
    folder = Path(str(spec.recipe.model))
    if not is_same_base(spec, str(folder)):
        raise OrchError(f"{folder} has changed since {spec.name} trained on it, and this needs it. Put it back.")


def has_stored_base(store: Store, spec: RunSpec) -> bool:
    """Returns whether the run's base model is only in a store or a bucket, where PEFT could not find it."""
    model = spec.recipe.model or ""
    return bool(spec.recipe.start.weights) or "://" in model or key_of(store, model) is not None
