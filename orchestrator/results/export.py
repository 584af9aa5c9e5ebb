"""Get a run's model out of the store: a copy of what it delivered, or a conversion of a checkpoint."""

import json
import math
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from orchestrator.checkpoints.catalog import choose_checkpoint, list_checkpoints
from orchestrator.checkpoints.integrity import read_file
from orchestrator.checkpoints.manifest import Damaged, Manifest
from orchestrator.checkpoints.outputs import get_output
from orchestrator.checkpoints.script_files import download_folder
from orchestrator.lineage.export_formats import ExportFormat, default_format, format_named
from orchestrator.lineage.results import best_result_step, stands_on_stored_base
from orchestrator.messages.errors import InputError, OrchError, require_extra
from orchestrator.messages.units import some
from orchestrator.models.config import quantisation
from orchestrator.models.support import is_multimodal, support_of
from orchestrator.results.model_card import model_card
from orchestrator.results.staging import NO_ROOM, staged
from orchestrator.runs.jobs.base import ResultKind
from orchestrator.runs.journal import load_spec, load_state
from orchestrator.runs.records.layout import RunKeys
from orchestrator.runs.records.spec import RunSpec
from orchestrator.runs.records.state import Attempt
from orchestrator.runs.streams.metrics import read_metrics
from orchestrator.storage.base import Store
from orchestrator.storage.folder_sync import CARD, checksums_match, folder_bytes
from orchestrator.system.cache import replacing


@dataclass(frozen=True)
class Exported:
    step: int
    bytes: int
    checked: str = ""  # What the check of a conversion covered.


def export_run(
    store: Store,
    run: str,
    folder: Path,
    *,
    step: int | None = None,
    merge: bool | None = None,
    format_name: str | None = None,
    name: str | None = None,
    progress: Callable[[str], None] = lambda text: None,
    warn: Callable[[str], None] = lambda text: None,
) -> Exported:
    """`folder` must be new or empty. It gets the whole export or nothing, but for a command's damaged output.

    Nothing can make that again, so the folder gets the files that are sound, and the rest are named in an error.
    By default an adapter is merged only where nobody else could load its base. `name` is what the card loads it by.
    """
    spec = load_spec(store, run)
    export_format = _choose_format(store, spec, merge, format_name, warn)
    exported = _export(store, spec, folder, step, export_format, progress, warn)
    if spec.job.result is ResultKind.MODEL and spec.data and spec.recipe.data:
        try:
            card = model_card(store, run, exported.step, export_format, name=name or folder.name or ".")
            with replacing(folder / CARD) as partial:
                partial.write_text(card, encoding="utf-8", errors="replace")
        except (OrchError, OSError) as error:
            warn(f"The export has no model card: {error}")
    return replace(exported, bytes=folder_bytes(folder))


def best_step(store: Store, run: str, warn: Callable[[str], None]) -> int:
    """Of the kept checkpoints, the one with the lowest held-out loss."""
    load_spec(store, run)
    metrics, manifests = read_metrics(store, run), list_checkpoints(store, run)
    kept = {manifest.step for manifest in manifests}
    # A kill can lose the last metrics, but not what a checkpoint has noted.
    losses = dict(manifests[-1].ranking.lowest) if manifests and manifests[-1].ranking else {}
    losses |= {
        step: loss
        for step, loss in zip(metrics.step.tolist(), metrics.eval_loss.tolist(), strict=True)
        if math.isfinite(loss)
    }
    if not (candidates := sorted(losses.keys() & kept)):
        raise InputError(f"No kept checkpoint of {run} has a held-out loss. Hold rows out, or report eval_loss.")
    best, overall = min(candidates, key=losses.__getitem__), min(losses, key=losses.__getitem__)
    if losses[overall] < losses[best]:
        warn(f"Step {overall} had {losses[overall]:.4f}, against {losses[best]:.4f}, but has no checkpoint.")
    return int(best)


def _choose_format(
    store: Store, spec: RunSpec, merge: bool | None, format_name: str | None, warn: Callable[[str], None]
) -> ExportFormat:
    """Returns the named format, or else the one that `merge` implies. Raises InputError if the run cannot give it."""
    run, training, is_model = spec.name, spec.recipe.training, spec.job.result is ResultKind.MODEL
    if format_name:
        export_format = format_named(format_name)
        if not (is_model and export_format.accepts(training)):
            raise InputError(f"{run} has no weights from which the format {format_name} can be made.")
        return export_format
    if merge and not is_model:
        raise InputError(f"{run} ran a command of your own, so orch knows of no adapter to merge. Leave out --merge.")
    if merge is None and training.adapter and (merge := stands_on_stored_base(store, spec)):
        warn(f"The base of {run} is only in a store, so its adapter is merged into it. --no-merge keeps them apart.")
    if merge:
        spec.check_known()
    return default_format(training, merge=bool(merge))


def _export(
    store: Store,
    spec: RunSpec,
    folder: Path,
    step: int | None,
    export_format: ExportFormat,
    progress: Callable[[str], None],
    warn: Callable[[str], None],
) -> Exported:
    run = spec.name
    state = load_state(store, run)
    can_copy = export_format.can_copy_output(spec.recipe.training)
    is_delivered = can_copy and state.result_step is not None and step in (None, state.result_step)
    delivered = state.attempts[-1] if is_delivered else None
    if delivered and (fault := _fault_of_first_release(store, spec)):
        warn(f"What {run} delivered {fault}, so it is made again.")
        delivered = None
    if delivered:
        progress("Downloading the final model")
        if exported := _export_output(store, spec, delivered, folder, warn, whole=step is not None):
            return exported
    with staged(folder) as staging:
        manifest = choose_checkpoint(store, run, best_result_step(state) if step is None else step)
        if step is None and manifest.step != state.result_step and manifest.step < (spec.total_steps or 0):
            warn(f"This is step {manifest.step} of {spec.total_steps}, the latest usable checkpoint of {run}.")
        progress(f"Exporting the checkpoint of step {manifest.step}")
        checked = _convert(store, spec, manifest, staging, export_format, warn)
        return Exported(manifest.step, folder_bytes(staging), checked or "")


def _fault_of_first_release(store: Store, spec: RunSpec) -> str:
    """The base's config is taken from the last checkpoint, since the base itself may be out of reach."""
    if not spec.setup.first_release or spec.job.result is not ResultKind.MODEL:
        return ""
    try:
        manifest = choose_checkpoint(store, spec.name, spec.total_steps)
        (extra,) = (read_file(store, manifest, file) for file in manifest.files if file.name == "extra.json")
        config = json.loads(json.loads(extra)["blueprint"])["config"]
    except OrchError:  # Then there is nothing to make it from.
        return ""
    support = support_of(config)
    if spec.recipe.training.adapter:
        was_text_only = is_multimodal(config) and support.causal not in ("", support.multimodal)
        return "does nothing on its base's own class" if was_text_only else ""
    return "says that it is quantised, and is not" if quantisation(config) else ""


def _export_output(
    store: Store, spec: RunSpec, attempt: Attempt, folder: Path, warn: Callable[[str], None], *, whole: bool
) -> Exported | None:
    """None where a checkpoint must stand in."""
    run, own = spec.name, spec.job.result is not ResultKind.MODEL
    with staged(folder) as staging:
        arrival = get_output(store, RunKeys(run).attempt(attempt.id), staging, warn)
        names = some(arrival.damaged, 20)
        usable = arrival.found and (not (names and whole) if own else checksums_match(staging))
        if not usable:
            warn(f"The final output of {run} is missing or damaged{names and ': '}{names}. Using its last checkpoint.")
            shutil.rmtree(staging, ignore_errors=True)
            staging.mkdir()
            return None
        exported = Exported(attempt.result_step, folder_bytes(staging))
    if names:
        raise OrchError(
            f"Files of {run}'s output are missing or damaged in the store: {names}. The rest is in {folder}."
        )
    if own and not arrival.checked:
        warn(f"{run}'s output is exported unchecked: the list of its files is lost, or the first release kept none.")
    return exported


def _convert(
    store: Store,
    spec: RunSpec,
    manifest: Manifest,
    into: Path,
    export_format: ExportFormat,
    warn: Callable[[str], None],
) -> str | None:
    run = spec.name
    if manifest.content == "files":
        try:
            download_folder(store, manifest, into, warn)
        except Damaged as error:
            raise OrchError(f"{run}'s checkpoint of step {manifest.step} is damaged: {error}.") from error
        return None
    spec.check_known()
    if spec.job.result is not ResultKind.MODEL:
        raise OrchError(
            f"{run}'s checkpoints hold your script's training state, which only the script can turn into a model. "
            f"What it writes to its output folder is exported once it has succeeded: orch resume {run}"
        )
    purpose = "Merging an adapter" if export_format.needs_merge(spec.recipe.training) else "Exporting a checkpoint"
    require_extra("train", "peft", purpose)
    options = [f"--store={store.url}", f"--run={run}", f"--step={manifest.step}", f"--into={into}"]
    options += [f"--parent={os.getpid()}"] if os.name == "posix" else []
    result = subprocess.run(
        [sys.executable, "-P", "-m", "trainers.export", *options, f"--format={export_format.name}"],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    if result.returncode < 0:
        raise OrchError(f"The export was ended by signal {-result.returncode}, perhaps for lack of memory.")
    if result.returncode in NO_ROOM:
        raise OSError(result.returncode, os.strerror(result.returncode))
    if result.returncode:
        raise OrchError(result.stderr.strip().rpartition("\n")[2])
    return result.stdout.strip().rpartition("\n")[2]
