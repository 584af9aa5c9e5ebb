"""Restores a script's checkpoint folder before the script starts, and commits the saves that it finishes there."""

import secrets
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial

import psutil

from orchestrator.checkpoints.catalog import list_checkpoints
from orchestrator.checkpoints.manifest import Manifest
from orchestrator.checkpoints.ranking import Ranking
from orchestrator.checkpoints.script_files import restore_folder
from orchestrator.runs.jobs.base import Checkpointing
from orchestrator.storage.base import StoreError
from trainers.runtime.uploader import StagedSave, Uploader, ranking_of_checkpoint
from trainers.worker.preparation import WorkerContext
from trainers.worker.processes import files_being_written
from trainers.worker.progress import Progress
from trainers.worker.script_checkpoints.listing import Listing, RenameDetector, list_saves
from trainers.worker.script_checkpoints.selection import FOLDER_QUIET_S, SaveSelector, ScriptState, Selection
from trainers.worker.script_checkpoints.staging import Staging, restore_links

# A large folder is polled less often, so that listing it takes at most this share of a core.
_POLL_EVERY_S, _POLL_CPU_SHARE = 0.1, 0.02
_MAX_SETTLE_S = 2.0
_WARN_AFTER_S = 300.0


class ScriptCheckpointer:
    """Polls the checkpoint folder on the main thread, using only the disk, and has an Uploader commit each save."""

    def __init__(self, context: WorkerContext, progress: Progress) -> None:
        self._context, self._progress = context, progress
        self._root, self._settings = context.scratch.checkpoints, context.spec.recipe.checkpoint
        self._root.mkdir(parents=True, exist_ok=True)
        self._renames, self._selector = RenameDetector(self._root), SaveSelector(self._root, self._settings.marker)
        self._committed: Selection | None = None
        self._selected: Selection | None = None
        self._selected_at = self._waiting_since = self._polled_at = self._next_poll_at = 0.0
        self._started_at = time.monotonic()
        self._queued: Selection | None = None
        # The losses of these saved steps may yet be reported.
        self._ranking, self._unranked_steps = Ranking(), list[int]()
        self._uploader = Uploader(context.store, context.spec, context.attempt.id, progress.warn)

    @property
    def saving(self) -> bool:
        return self._uploader.busy

    @property
    def failing(self) -> bool:
        return self._uploader.error is not None

    def restore(self) -> None:
        """Downloads the latest checkpoint, unless it holds tensors, which the script restores through `orch.Loop`."""
        context, run = self._context, self._context.spec.name
        store = context.retrying_store(self._progress)
        manifests = list_checkpoints(store, run)
        if not (
            context.spec.job.checkpointing is Checkpointing.OWN or (manifests and manifests[-1].content == "tensors")
        ):
            self._progress.set(phase="restoring")
            attempt = None if context.nodes.rank else context.attempt.id
            step = 0
            if manifest := restore_folder(store, run, self._root, attempt, self._progress.warn):
                step, self._ranking = manifest.step, ranking_of_checkpoint(store, run, manifest)
                restore_links(self._root)
                self._selector.trust_restored(listing := self._list_saves())
                self._committed = self._selector.select(listing, ScriptState(time.monotonic(), None, clean_exit=True))
                self._progress.add(downloaded_bytes=manifest.bytes)
                self._progress.set(checkpoint_step=step, checkpoint_bytes=manifest.bytes)
            self._progress.set(from_step=step, step=step)
        self._started_at = time.monotonic()

    def poll(self, processes: Callable[[], Sequence[psutil.Process]]) -> None:
        """Queues any newly finished save.

        Raises StoreError once commits have failed for longer than the recipe allows.
        """
        now = time.monotonic()
        if self._context.nodes.rank or now < self._next_poll_at:
            return
        before, cpu_s = self._selected, time.thread_time()
        open_files = cache(lambda: files_being_written(processes()))
        self._select(ScriptState(now, open_files, metrics_modified_ns=self._metrics_modified_ns()))
        self._polled_at = now
        self._next_poll_at = now + max(_POLL_EVERY_S, (time.thread_time() - cpu_s) / _POLL_CPU_SHARE)
        if now - self._started_at > _WARN_AFTER_S:
            self.warn_if_nothing_saved()
        uploader, selected = self._uploader, self._selected
        if uploader.error and uploader.unsaved_s > self._context.retry_timeout_s:
            raise StoreError(
                f"Stopped, since saves have failed for {self._settings.max_unsaved_minutes:g} minutes. {uploader.error}"
            )
        if not (selected and self._is_new(selected)) or (
            uploader.busy and (not uploader.error or selected == self._queued)
        ):
            self._waiting_since = now
        # A new selection waits for one more poll, since `last.ckpt` may be about to follow.
        elif selected == before or now - self._waiting_since > _MAX_SETTLE_S:
            self._queue_upload(selected)

    def finish(self, frozen: Sequence[psutil.Process] | None, *, clean_exit: bool, retrying: bool = True) -> None:
        """Commits the last finished save of a script that is dead, or whose processes are `frozen`."""
        if self._context.nodes.rank:
            return
        self._uploader.wait()
        open_files = None if frozen is None else cache(partial(files_being_written, frozen))
        self._select(ScriptState(self._polled_at, open_files, clean_exit, self._metrics_modified_ns()))
        if self._selected and self._is_new(self._selected, settled=clean_exit):
            self._progress.set(phase="saving")
            self._queue_upload(self._selected)
            self._uploader.finish(self._context.retry_timeout_s if retrying else 0.0)

    def warn_if_nothing_saved(self) -> None:
        if self._context.spec.job.checkpointing is Checkpointing.NONE:
            return
        if self._progress.heartbeat.checkpoint_step is None and not self.saving:
            self._progress.warn(
                "The command has committed no checkpoint, so a preemption will lose everything. Have it save to "
                "$ORCH_CHECKPOINT_DIR and resume from there, or use orch.Loop or orch.OrchCallback.",
                "nothing saved",
            )

    def _list_saves(self) -> Listing:
        return list_saves(self._root, self._settings.marker, self._renames)

    def _select(self, script: ScriptState) -> None:
        with suppress(OSError):
            selected = self._selector.select(self._list_saves(), script)
            if selected and selected != self._selected:
                self._selected, self._selected_at = selected, time.monotonic()
                if not self._progress.steps_seen and selected.number and self._is_new(selected):
                    self._progress.set(step=self._step_of(selected))

    def _metrics_modified_ns(self) -> int:
        with suppress(OSError):
            stat = self._context.scratch.metrics_file.stat()
            return stat.st_mtime_ns if stat.st_size else 0
        return 0

    def _is_new(self, selection: Selection, settled: bool = False) -> bool:
        """Returns whether a selection should be committed after the last checkpoint.

        A script may delete its last save before it writes the next, and what is left must not replace the checkpoint.
        """
        last = self._committed
        if last is None:
            return True
        if selection.files.items() <= last.files.items():
            return False
        if selection.number and last.number:
            return selection.number.kind != last.number.kind or selection.number.value >= last.number.value
        settled |= time.monotonic() - self._selected_at > FOLDER_QUIET_S
        top_level_names = [{name.partition("/")[0] for name in compared.files} for compared in (selection, last)]
        return bool(selection.number) or not top_level_names[0] < top_level_names[1] or settled

    def _step_of(self, selection: Selection) -> int:
        """Returns the save's step: from its name, else as the script reported it, else by counting the saves."""
        heartbeat, reported = self._progress.heartbeat, self._progress.steps_seen > 0
        last = heartbeat.checkpoint_step or 0
        if selection.number and not (selection.number.is_epoch and reported):
            return max(last, selection.number.value)
        return max(last, heartbeat.step) if reported else last + 1

    def _queue_upload(self, selection: Selection) -> None:
        def on_commit(manifest: Manifest, took_s: float) -> None:
            self._committed, step = selection, max(manifest.step, self._progress.heartbeat.step)
            self._progress.add(uploaded_bytes=manifest.bytes)
            self._progress.set(step=step, checkpoint_step=manifest.step, checkpoint_bytes=manifest.bytes, save_s=took_s)

        self._progress.set(saves_lack_steps=not (selection.number or self._progress.steps_seen))
        folder = self._context.scratch / f"staged-{secrets.token_hex(4)}"
        self._queued, staging = selection, Staging(self._root, selection, folder, self._progress.warn)
        step = self._step_of(selection)
        self._uploader.add(
            StagedSave(
                step, folder, on_commit, staging.fill, staging.confirm, ranking=self._update_ranking(step, selection)
            )
        )

    def _update_ranking(self, step: int, selection: Selection) -> Ranking | None:
        """Adds the held-out losses of saved steps to the ranking, and returns it unless it is empty.

        A script may report a step's loss before or after it saves that step.
        """
        # The name gives no step, and the script may have reported later steps since it saved.
        if not selection.number or selection.number.is_epoch:
            saved_at = max(signature.modified_ns for signature in selection.files.values()) / 1e9
            if (loss_at_save := self._progress.eval_loss_at(saved_at)) is not None:
                self._ranking = self._ranking.with_evaluation(step, loss_at_save)
        for saved_step in (*self._unranked_steps, step):
            if (loss := self._progress.eval_losses.get(saved_step)) is not None:
                self._ranking = self._ranking.with_evaluation(saved_step, loss)
        self._unranked_steps = [*self._unranked_steps[-1:], step]
        return self._ranking if self._ranking.evaluated_step else None
