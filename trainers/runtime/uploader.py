"""Commits the folders that a script saves, in the background and in order, for the worker and for OrchCallback."""

import os
import shutil
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from orchestrator.checkpoints.contents import read_contents, rebuild_folder, warn_of_left_out
from orchestrator.checkpoints.manifest import Manifest
from orchestrator.checkpoints.ranking import Ranking
from orchestrator.checkpoints.retention import Retention, is_milestone
from orchestrator.checkpoints.script_files import commit_folder
from orchestrator.evaluation.records import held_out_loss
from orchestrator.runs.records.codec import DamagedRecord
from orchestrator.runs.records.spec import RunSpec
from orchestrator.storage.base import Store, StoreError
from orchestrator.system.threads import start_thread

_RETRY_S = 5.0


class SaveWithdrawn(Exception):
    """A save turned out to be unfinished, so it is dropped. This is not a failure."""


@dataclass(eq=False)
class StagedSave:
    """Describes a save that waits in a staging folder for its upload."""

    step: int
    folder: Path  # The uploader takes this folder over, and deletes it.
    # It is called with the manifest and the seconds that the upload took.
    on_commit: Callable[[Manifest, float], None]
    # It is called before the first try, for a folder that is slow to fill.
    fill: Callable[[], None] | None = None
    # It is called between the upload and the commit, and may raise SaveWithdrawn.
    confirm: Callable[[], None] = lambda: None
    since: float = field(default_factory=time.monotonic)  # The save began at this monotonic time.
    ranking: Ranking | None = None


class Uploader:
    """Uploads and commits staged saves on a thread of its own.

    A save that the store refuses is tried again. A waiting save is dropped for a newer one, unless it is a milestone or
    the best.
    """

    def __init__(self, store: Store, spec: RunSpec, attempt: str, warn: Callable[[str], None]) -> None:
        self._store, self._run, self._settings = store, spec.name, spec.recipe.checkpoint
        self._attempt, self._warn = attempt, warn
        self._retention = Retention(store, spec.name, attempt, self._settings.keep, self._settings.keep_every_steps)
        self._queue: list[StagedSave] = []  # The first save is being uploaded, or has failed.
        self._changed = threading.Condition()
        self._tries = 0
        self._unsaved_since: float | None = None
        self.error: Exception | None = None  # This is the error of the last try, if it failed.
        start_thread(self._upload_forever)

    @property
    def busy(self) -> bool:
        return bool(self._queue)

    @property
    def unsaved_s(self) -> float:
        since = self._unsaved_since
        return 0.0 if since is None else time.monotonic() - since

    def add(self, staged: StagedSave) -> None:
        with self._changed:
            self._queue.append(staged)
            self._discard(self._queue[1:-1])
            self._unsaved_since = self._unsaved_since or staged.since
            self._changed.notify_all()

    def wait(self) -> bool:
        """Waits until every save is committed, or one more try has failed. Returns whether the last try succeeded."""
        with self._changed:
            tries = self._tries
            self._changed.wait_for(lambda: not self._queue or (self.error and self._tries > tries))
            return not self.error

    def finish(self, retry_timeout_s: float) -> None:
        """Returns once every save is committed. Raises the last error once retrying has timed out or cannot help."""
        deadline = time.monotonic() + retry_timeout_s
        while not self.wait():
            if self.error and (time.monotonic() >= deadline or not self._queue):
                raise self.error

    def _discard(self, outdated: list[StagedSave]) -> None:
        ranking = self._queue[-1].ranking
        for staged in outdated:
            is_best = ranking and ranking.best_step == staged.step
            if not (is_best or is_milestone(staged.step, self._settings.keep_every_steps)):
                self._remove(staged)

    def _remove(self, staged: StagedSave) -> None:
        self._queue.remove(staged)
        shutil.rmtree(staged.folder, ignore_errors=True)

    def _upload_forever(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue)
                self._discard(self._queue[:-1] if self.error else [])
                staged = self._queue[0]
            error = self._commit(staged)
            with self._changed:
                if not isinstance(error, StoreError):
                    self._remove(staged)
                if not error:
                    self._unsaved_since = self._queue[0].since if self._queue else None
                self.error, self._tries = error, self._tries + 1
                self._changed.notify_all()
            if error:
                self._warn(f"The save of step {staged.step} failed, and will be made up for. {error}")
                time.sleep(min(_RETRY_S, self._settings.max_unsaved_minutes * 60))

    def _commit(self, staged: StagedSave) -> Exception | None:
        began_at = time.monotonic()
        try:
            with suppress(SaveWithdrawn):
                fill, staged.fill = staged.fill, None
                if fill:
                    fill()
                arguments = (self._store, self._run, self._attempt, staged.step, staged.folder)
                manifest = commit_folder(*arguments, self._retention, self._warn, staged.confirm, staged.ranking)
                staged.on_commit(manifest, time.monotonic() - began_at)
        except Exception as error:
            return error
        return None


def ranking_of_checkpoint(store: Store, run: str, manifest: Manifest) -> Ranking:
    """Returns a checkpoint's ranking, with the loss of its own step if a script has reported that after saving."""
    ranking = manifest.ranking or Ranking()
    with suppress(DamagedRecord):
        if ranking.evaluated_step < manifest.step and (loss := held_out_loss(store, run, manifest.step)) is not None:
            return ranking.with_evaluation(manifest.step, loss)
    return ranking


def link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(os.path.realpath(source), target)
    except OSError:  # The target is on another file system, or on one without hard links.
        shutil.copy(source, target)


def mirror_folder(folder: Path, target: Path, warn: Callable[[str], None]) -> None:
    """Recreates in `target` all of a folder that a checkpoint can hold, with hard links where possible."""
    contents = read_contents(folder)
    rebuild_folder(contents.files, contents.layout, target, warn, link_or_copy)
    warn_of_left_out(folder.name, contents.left_out, warn)
