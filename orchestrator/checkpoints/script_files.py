"""Checkpoints made of the files that a script wrote itself, with the same guarantees as the engine's."""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from orchestrator.checkpoints.contents import Layout, lay_out, read_contents, tell_left_out
from orchestrator.checkpoints.manifest import Damaged, Manifest, Place, commit
from orchestrator.checkpoints.ranking import Ranking
from orchestrator.checkpoints.recovery import Recovery
from orchestrator.checkpoints.retention import Retention, freeing_room, is_milestone
from orchestrator.checkpoints.transfer import fetch_file, put_contents
from orchestrator.messages.errors import OrchError
from orchestrator.runs.records.codec import NewerFormat
from orchestrator.storage.base import Store, StoreError, disk_errors
from orchestrator.system.threads import in_parallel

_FILES = "files/"  # So that a script's own manifest.json is not taken for ours.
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
    """Upload a folder as the checkpoint of a step, and return once it is committed.

    Whoever saves again and again passes the same `retention` each time. `confirm` is called between the upload
    and the commit, which it can prevent by raising.
    """
    contents = read_contents(folder)
    if not contents.files:
        raise OrchError(f"{folder} holds no files, so there is nothing to save for step {step}.")
    place = Place.new(run, attempt, step)
    retention.begin(place)

    with freeing_room(store, place.prefix):
        files = put_contents(store, place.prefix + _FILES, contents, _THREADS, all_or_none=True)
    confirm()
    manifest = Manifest(
        content="files",
        step=place.step,
        attempt=attempt,
        path=place.path,
        created_at=time.time(),
        milestone=is_milestone(step, retention.keep_every_steps),
        raw_bytes=sum(file.size for file in files),
        files=tuple(file.replace(name=_FILES + file.name) for file in files),
        layout=None if contents.layout == Layout() else contents.layout,
        ranking=ranking,
    )
    commit(store, manifest)
    tell_left_out(f"the checkpoint of step {step}", contents.left_out, on_warning)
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
    """Download the latest undamaged checkpoint. Its files appear in `into` only once all have been checked.

    None if there never was one, or if it holds tensors, which the script restores through the engine.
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
    """Raises Damaged, and then leaves `into` as it was."""
    with disk_errors(into):
        into.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=into, prefix=".restoring-") as staging:
            staged = [(file, Path(staging, str(number))) for number, file in enumerate(manifest.files)]
            in_parallel(lambda pair: fetch_file(store, manifest.key(pair[0].name), *pair), staged, _THREADS)
            files = {file.name.removeprefix(_FILES): path for file, path in staged}
            lay_out(files, manifest.layout or Layout(), into, on_warning)
