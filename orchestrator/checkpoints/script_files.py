"""Commits and restores checkpoints made of a script's own files, with the same guarantees as the engine's."""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from orchestrator.checkpoints.contents import Layout, read_contents, rebuild_folder, warn_of_left_out
from orchestrator.checkpoints.manifest import CheckpointLocation, Damaged, Manifest, commit
from orchestrator.checkpoints.ranking import Ranking
from orchestrator.checkpoints.recovery import Recovery
from orchestrator.checkpoints.retention import Retention, clean_up_if_full, is_milestone
from orchestrator.checkpoints.transfer import fetch_file, put_contents
from orchestrator.messages.errors import OrchError
from orchestrator.runs.records.codec import NewerFormat
from orchestrator.storage.base import Store, StoreError, disk_errors
from orchestrator.system.threads import in_parallel

_FILES_PREFIX = "files/"  # The prefix keeps a script's own manifest.json apart from orch's.
_THREADS = 4


def commit_folder(
    store: Store,
    run: str,
    attempt: str,
    step: int,
    folder: Path,
    retention: Retention,
    on_warning: Callable[[str], None] = lambda text: None,
    confirm: Callable[[], None] = lambda: None,
    ranking: Ranking | None = None,
) -> Manifest:
    """Uploads a folder as the checkpoint of a step, and returns once it is committed.

    A caller that saves repeatedly passes the same `retention` each time. `confirm` is called between the upload and the
    commit, and can prevent the commit by raising.
    """
    contents = read_contents(folder)
    if not contents.files:
        raise OrchError(f"{folder} holds no files, so there is nothing to save for step {step}.")
    location = CheckpointLocation.new(run, attempt, step)
    retention.begin(location)

    with clean_up_if_full(store, location.prefix):
        files = put_contents(store, location.prefix + _FILES_PREFIX, contents, _THREADS, all_or_none=True)
    confirm()
    manifest = Manifest(
        content="files",
        step=location.step,
        attempt=attempt,
        path=location.path,
        created_at=time.time(),
        milestone=is_milestone(step, retention.keep_every_steps),
        raw_bytes=sum(file.size for file in files),
        files=tuple(file.replace(name=_FILES_PREFIX + file.name) for file in files),
        layout=None if contents.layout == Layout() else contents.layout,
        ranking=ranking,
    )
    commit(store, manifest)
    warn_of_left_out(f"the checkpoint of step {step}", contents.left_out, on_warning)
    try:
        retention.apply()
    except (StoreError, NewerFormat) as error:
        on_warning(f"Step {step} is saved, but older checkpoints were not deleted. {error}")
    return manifest


def restore_folder(
    store: Store,
    run: str,
    into: Path,
    attempt: str | None = None,
    on_warning: Callable[[str], None] = lambda text: None,
) -> Manifest | None:
    """Downloads the latest undamaged checkpoint. Its files appear in `into` only once all have been checked.

    Returns None if there never was a checkpoint, or if it holds tensors, which the script restores through the engine.
    """
    recovery = Recovery(store, run, attempt, on_warning)
    while manifest := recovery.choose():
        if manifest.content != "files":
            return None
        try:
            download_folder(store, manifest, into, on_warning)
        except Damaged as error:
            recovery.reject(manifest, str(error))
        else:
            return manifest
    return None


def download_folder(
    store: Store, manifest: Manifest, into: Path, on_warning: Callable[[str], None] = lambda text: None
) -> None:
    """Downloads one checkpoint's files. If any is damaged, it raises Damaged and leaves `into` as it was."""
    with disk_errors(into):
        into.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=into, prefix=".restoring-") as staging:
            staged = [(file, Path(staging, str(number))) for number, file in enumerate(manifest.files)]
            in_parallel(lambda pair: fetch_file(store, manifest.key(pair[0].name), *pair), staged, _THREADS)
            files = {file.name.removeprefix(_FILES_PREFIX): path for file, path in staged}
            rebuild_folder(files, manifest.layout or Layout(), into, on_warning)
