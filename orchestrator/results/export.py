"""Gets a run's model out of the store, by copying the output that the run delivered or by converting a checkpoint."""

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
from orchestrator.lineage.results import best_result_step, has_stored_base
from orchestrator.messages.errors import InputError, OrchError, require_extra
from orchestrator.messages.units import list_some
from orchestrator.models.config import quantisation
from orchestrator.models.export_formats import ExportFormat, default_format, format_named
from orchestrator.models.support import is_multimodal, support_of
from orchestrator.results.model_card import model_card
from orchestrator.results.staging import DISK_FULL_ERRNOS, staging_folder
from orchestrator.runs.jobs.base import ResultKind
from orchestrator.runs.journal import load_spec, load_state
from orchestrator.runs.records.layout import RunKeys
from orchestrator.runs.records.spec import RunSpec
from orchestrator.runs.records.state import Attempt
from orchestrator.runs.streams.metrics import read_metrics
from orchestrator.storage.base import Store
from orchestrator.storage.folder_sync import MODEL_CARD, checksums_match, folder_bytes
from orchestrator.system.cache import replacing


@dataclass(frozen=True)
class Exported:
    step: int
    bytes: int
    checked: str = ""  # This sentence says what the check of a conversion covered. A copy has none.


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
    """Writes a run's model into `folder`, which must be new or empty, and adds a model card.

    The folder gets the whole export or nothing. The exception is the damaged output of a user's own command, which
    nothing can make again: the folder gets the intact files, and an error names the rest.

    `format_name` picks a format from `EXPORT_FORMATS`. Without it `merge` decides, and by default an adapter is merged
    only if nobody else could load its base. The card's example loads the model by `name`.
    """
    spec = load_spec(store, run)
    export_format = _choose_format(store, spec, merge, format_name, warn)
    exported = _export(store, spec, folder, step, export_format, progress, warn)
    if spec.job.result is ResultKind.MODEL and spec.data and spec.recipe.data:
        try:
            card = model_card(store, run, exported.step, export_format, name=name or folder.name or ".")
            with replacing(folder / MODEL_CARD) as partial:
                partial.write_text(card, encoding="utf-8", errors="replace")
        except (OrchError, OSError) as error:
            warn(f"The export has no model card: {error}")
    return replace(exported, bytes=folder_bytes(folder))


def best_step(store: Store, run: str, warn: Callable[[str], None]) -> int:
    """Returns the step of the kept checkpoint with the lowest held-out loss."""
    load_spec(store, run)
    metrics, manifests = read_metrics(store, run), list_checkpoints(store, run)
    kept_steps = {manifest.step for manifest in manifests}
    # A kill can lose the latest metrics, but not the losses that a checkpoint's manifest records.
    losses = dict(manifests[-1].ranking.lowest) if manifests and manifests[-1].ranking else {}
    losses |= {
        step: loss
        for step, loss in zip(metrics.step.tolist(), metrics.eval_loss.tolist(), strict=True)
        if math.isfinite(loss)
    }
    if not (scored_steps := sorted(losses.keys() & kept_steps)):
        raise InputError(f"No kept checkpoint of {run} has a held-out loss. Hold rows out, or report eval_loss.")
    best, overall = min(scored_steps, key=losses.__getitem__), min(losses, key=losses.__getitem__)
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
    if merge is None and training.adapter and (merge := has_stored_base(store, spec)):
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
    """Copies the delivered output if it is what was asked for and is intact. Otherwise converts a checkpoint."""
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
        if exported := _copy_output(store, spec, delivered, folder, warn, must_be_whole=step is not None):
            return exported
    with staging_folder(folder) as staging:
        manifest = choose_checkpoint(store, run, best_result_step(state) if step is None else step)
        if step is None and manifest.step != state.result_step and manifest.step < (spec.total_steps or 0):
            warn(f"This is step {manifest.step} of {spec.total_steps}, the latest usable checkpoint of {run}.")
        progress(f"Exporting the checkpoint of step {manifest.step}")
        coverage = _convert(store, spec, manifest, staging, export_format, warn)
        return Exported(manifest.step, folder_bytes(staging), coverage or "")


def _fault_of_first_release(store: Store, spec: RunSpec) -> str:
    """Returns what is wrong with the output that the first release delivered for this run, or an empty string.

    The base's config is taken from the last checkpoint, since the base itself may be out of reach.
    """
    if not spec.setup.first_release or spec.job.result is not ResultKind.MODEL:
        return ""
    try:
        manifest = choose_checkpoint(store, spec.name, spec.total_steps)
        (extra,) = (read_file(store, manifest, file) for file in manifest.files if file.name == "extra.json")
        config = json.loads(json.loads(extra)["blueprint"])["config"]
    except OrchError:  # Without that checkpoint, the output could not be made again anyway.
        return ""
    support = support_of(config)
    if spec.recipe.training.adapter:
        was_text_only = is_multimodal(config) and support.causal not in ("", support.multimodal)
        return "does nothing on its base's own class" if was_text_only else ""
    return "says that it is quantised, and is not" if quantisation(config) else ""


def _copy_output(
    store: Store, spec: RunSpec, attempt: Attempt, folder: Path, warn: Callable[[str], None], *, must_be_whole: bool
) -> Exported | None:
    """Copies an attempt's output into the folder. Returns None if a checkpoint must be exported instead."""
    run, is_from_command = spec.name, spec.job.result is not ResultKind.MODEL
    with staging_folder(folder) as staging:
        download = get_output(store, RunKeys(run).attempt(attempt.id), staging, warn)
        damaged_names = list_some(download.damaged, 20)
        usable = download.found and (
            not (damaged_names and must_be_whole) if is_from_command else checksums_match(staging)
        )
        if not usable:
            warn(
                f"The final output of {run} is missing or damaged{damaged_names and ': '}{damaged_names}. "
                "Using its last checkpoint."
            )
            shutil.rmtree(staging, ignore_errors=True)
            staging.mkdir()
            return None
        exported = Exported(attempt.result_step, folder_bytes(staging))
    if damaged_names:
        raise OrchError(
            f"Files of {run}'s output are missing or damaged in the store: {damaged_names}. The rest is in {folder}."
        )
    if is_from_command and not download.checked:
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
    """Writes a checkpoint into a folder, and returns what the check covered. A script's files are copied unchecked.

    The conversion runs in a subprocess, since it needs torch and this package never imports torch.
    """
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
    arguments = [f"--store={store.url}", f"--run={run}", f"--step={manifest.step}", f"--into={into}"]
    arguments += [f"--parent={os.getpid()}"] if os.name == "posix" else []
    result = subprocess.run(
        [sys.executable, "-P", "-m", "trainers.export", *arguments, f"--format={export_format.name}"],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    if result.returncode < 0:
        raise OrchError(f"The export was ended by signal {-result.returncode}, perhaps for lack of memory.")
    if result.returncode in DISK_FULL_ERRNOS:
        raise OSError(result.returncode, os.strerror(result.returncode))
    if result.returncode:
        raise OrchError(result.stderr.strip().rpartition("\n")[2])
    return result.stdout.strip().rpartition("\n")[2]
