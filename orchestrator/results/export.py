"""Gets a run's model out of the store, by copying the output that the run delivered or by converting a checkpoint."""

import math
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path

from orchestrator.checkpoints.catalog import choose_checkpoint, list_checkpoints
from orchestrator.checkpoints.manifest import Damaged, Manifest
from orchestrator.checkpoints.outputs import get_output
from orchestrator.checkpoints.script_files import download_folder
from orchestrator.lineage.results import best_result_step, has_stored_base
from orchestrator.messages.errors import InputError, OrchError, require_extra
from orchestrator.messages.units import list_some
from orchestrator.models.config import quantisation
from orchestrator.models.export_formats import GGUF, ExportFormat, MadeFrom, default_format, format_named
from orchestrator.models.gguf import read_check, require_architecture
from orchestrator.models.support import is_multimodal, support_of
from orchestrator.results.conversion import Conversion, stored_blueprint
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
from orchestrator.system.processes import process_group


@dataclass(frozen=True)
class Exported:
    step: int
    bytes: int
    checked: str = ""  # This sentence says what the check of a conversion covered. A copy has none.


@dataclass(frozen=True)
class Elsewhere:
    """How a conversion gets done on a rented machine."""

    # This takes the conversion and what this computer lacks for it. Its block begins once the run has succeeded.
    run: Callable[[Conversion, str], AbstractContextManager[None]]
    is_forced: bool = False  # The user has named a provider, so this computer's size does not matter.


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
    elsewhere: Elsewhere | None = None,
) -> Exported:
    """Writes a run's model into `folder`, which must be new or empty, and adds a model card.

    The folder gets the whole export or nothing. The exception is the damaged output of a user's own command, which
    nothing can make again: the folder gets the intact files, and an error names the rest.

    `format_name` picks a format from `EXPORT_FORMATS`. Without it `merge` decides, and by default an adapter is merged
    only if nobody else could load its base, or if its context is extended. The card's example loads the model by
    `name`. With `elsewhere`, a whole model that this computer cannot convert is converted on a rented machine.
    """
    spec = load_spec(store, run)
    export_format = _choose_format(store, spec, merge, format_name, warn)
    exported = _export(store, spec, folder, step, export_format, progress, warn, elsewhere)
    if check := read_check(folder):
        exported = replace(exported, checked=check.summary)
        for text in check.warnings:
            warn(text)
    if spec.job.result is ResultKind.MODEL and spec.data and spec.recipe.data:
        try:
            card = model_card(store, run, exported.step, export_format, name=name or folder.name or ".", check=check)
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
    if training.adapter and spec.recipe.extend_context:
        if merge is False or (format_name and not format_named(format_name).needs_merge(training)):
            raise InputError(
                f"{run} has an extended context, which only a whole model's config can carry. On its own, its adapter "
                "would run on a base with other positions than it was trained with. Export it merged."
            )
        merge = True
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
    elsewhere: Elsewhere | None,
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
        if step is None and manifest.step != state.result_step and manifest.step < (state.total_steps(spec) or 0):
            warn(f"This is step {manifest.step} of {state.total_steps(spec)}, the latest usable checkpoint of {run}.")
        conversion = _conversion(store, spec, manifest, export_format)
        if conversion and elsewhere and ((shortage := conversion.shortage(folder)) or elsewhere.is_forced):
            conversion.require_room_for_result(folder)
            with elsewhere.run(conversion, shortage):
                _fetch_conversion(store, conversion.run, staging, warn)
            return Exported(manifest.step, folder_bytes(staging), "The rented machine has checked it.")
        progress(f"Exporting the checkpoint of step {manifest.step}")
        coverage = _convert(store, spec, manifest, staging, export_format, progress, warn)
        return Exported(manifest.step, folder_bytes(staging), coverage or "")


def _conversion(store: Store, spec: RunSpec, manifest: Manifest, export_format: ExportFormat) -> Conversion | None:
    """Returns the conversion if it makes a whole model. Raises InputError if the format cannot hold this model."""
    if spec.job.result is not ResultKind.MODEL or export_format.made_from is not MadeFrom.WHOLE_MODEL:
        return None
    if export_format.name == GGUF.name and spec.setup.has_images:
        raise InputError(
            f"{spec.name} was trained on images, and its GGUF file would hold only the text model. Export it without "
            "--gguf. llama.cpp's own converter makes both of the files that it needs from `orch export --merge`."
        )
    try:
        blueprint = stored_blueprint(store, manifest)
    except Damaged:  # The conversion reports this.
        return None
    if export_format.name == GGUF.name:
        has_towers = not (spec.setup.first_release or spec.recipe.training.from_scratch)
        require_architecture(spec.name, blueprint["config"], has_towers=has_towers)
    return Conversion.of(spec, manifest.step, export_format, blueprint)


def _fetch_conversion(store: Store, run: str, into: Path, warn: Callable[[str], None]) -> None:
    """Downloads what the run of a conversion has made."""
    download = get_output(store, RunKeys(run).attempt(load_state(store, run).attempts[-1].id), into, warn)
    if not (download.found and checksums_match(into)):
        raise OrchError(f"What {run} made is damaged in the store. Run `orch delete {run}`, then this again.")


def _fault_of_first_release(store: Store, spec: RunSpec) -> str:
    """Returns what is wrong with the output that the first release delivered for this run, or an empty string.

    The base's config is taken from the last checkpoint, since the base itself may be out of reach.
    """
    if not spec.setup.first_release or spec.job.result is not ResultKind.MODEL:
        return ""
    try:
        config = stored_blueprint(store, choose_checkpoint(store, spec.name, spec.total_steps))["config"]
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
    progress: Callable[[str], None],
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
    command = [sys.executable, "-P", "-m", "trainers.export", *arguments, f"--format={export_format.full_name}"]
    return _run_conversion(command, progress)


def _run_conversion(command: list[str], progress: Callable[[str], None]) -> str:
    """Runs the conversion, and returns the last line that it prints. A line that is no sentence is its progress."""
    line, env = "", os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    with tempfile.TemporaryFile("w+", errors="replace") as errors:
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": errors}
        with process_group(command, env=env, text=True, errors="replace", **streams) as process:
            for line in process.stdout or ():
                if not line.rstrip().endswith("."):
                    progress(line.strip())
            code = process.wait()
        errors.seek(0)
        last_error = errors.read().strip().rpartition("\n")[2]
    if code < 0:
        raise OrchError(f"The export was ended by signal {-code}, perhaps for lack of memory.")
    if code in DISK_FULL_ERRNOS:
        raise OSError(code, os.strerror(code))
    if code:
        raise OrchError(last_error)
    return line.strip()
