"""Restore a script's checkpoint folder before it starts, and commit what it finishes there."""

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
from trainers.runtime.uploader import Staged, Uploader, ranking_after
from trainers.worker.preparation import Context
from trainers.worker.processes import files_being_written
from trainers.worker.progress import Progress
from trainers.worker.script_checkpoints.choice import FOLDER_QUIET_S, Choice, Chooser, Moment
from trainers.worker.script_checkpoints.listing import Inventory, list_saves
from trainers.worker.script_checkpoints.renames import Renames
from trainers.worker.script_checkpoints.staging import Staging, restore_links

_LOOK_EVERY_S, _LOOK_SHARE = 0.1, 0.02
_MAX_SETTLE_S = 2.0
_WARN_AFTER_S = 300.0


class Keeper:
    """The main thread looks, which takes only the disk. The uploader does the rest."""

    def __init__(self, context: Context, progress: Progress) -> None:
        self._context, self._progress = context, progress
        self._root, self._rules = context.scratch.checkpoints, context.spec.recipe.checkpoint
        self._root.mkdir(parents=True, exist_ok=True)
        self._renames, self._chooser = Renames(self._root), Chooser(self._root, self._rules.marker)
        self._committed: Choice | None = None
        self._chosen: Choice | None = None
        self._chosen_at = self._waiting_since = self._looked_at = self._next_look_at = 0.0
        self._started_at = time.monotonic()
        self._handed: Choice | None = None
        self._ranking, self._unranked = Ranking(), list[int]()  # Saved steps whose loss may yet be reported.
        self._uploader = Uploader(context.store, context.spec, context.attempt.id, progress.warn)

    @property
    def saving(self) -> bool:
        return self._uploader.busy

    @property
    def failing(self) -> bool:
        return self._uploader.error is not None

    def restore(self) -> None:
        """A checkpoint of tensors is left to the script, which restores it through the API."""
        context, run = self._context, self._context.spec.name
        store = context.retrying_store(self._progress)
        found = list_checkpoints(store, run)
        if not (context.spec.job.checkpointing is Checkpointing.OWN or (found and found[-1].content == "tensors")):
            self._progress.set(phase="restoring")
            attempt = None if context.nodes.rank else context.attempt.id
            step = 0
            if manifest := restore_folder(store, run, self._root, attempt, self._progress.warn):
                step, self._ranking = manifest.step, ranking_after(store, run, manifest)
                restore_links(self._root)
                self._chooser.trust(listing := self._list())
                self._committed = self._chooser.choose(listing, Moment(time.monotonic(), None, clean_exit=True))
                self._progress.add(downloaded_bytes=manifest.bytes)
                self._progress.set(checkpoint_step=step, checkpoint_bytes=manifest.bytes)
            self._progress.set(from_step=step, step=step)
        self._started_at = time.monotonic()

    def look(self, processes: Callable[[], Sequence[psutil.Process]]) -> None:
        """Raises StoreError once commits have failed for longer than the recipe allows."""
        now = time.monotonic()
        if self._context.nodes.rank or now < self._next_look_at:
            return
        before, cpu_s = self._chosen, time.thread_time()
        self._choose(Moment(now, cache(lambda: files_being_written(processes())), reported_ns=self._reported_ns()))
        self._looked_at, self._next_look_at = now, now + max(_LOOK_EVERY_S, (time.thread_time() - cpu_s) / _LOOK_SHARE)
        if now - self._started_at > _WARN_AFTER_S:
            self.warn_if_nothing_saved()
        uploader, chosen = self._uploader, self._chosen
        if uploader.error and uploader.unsaved_s > self._context.retry_timeout_s:
            raise StoreError(
                f"Stopped, since saves have failed for {self._rules.max_unsaved_minutes:g} minutes. {uploader.error}"
            )
        if not (chosen and self._is_new(chosen)) or (uploader.busy and (not uploader.error or chosen == self._handed)):
            self._waiting_since = now
        elif chosen == before or now - self._waiting_since > _MAX_SETTLE_S:  # `last.ckpt` may be about to follow.
            self._hand_over(chosen)

    def finish(self, frozen: Sequence[psutil.Process] | None, *, clean_exit: bool, patient: bool = True) -> None:
        """Commit the last finished save of a script that is frozen or gone."""
        if self._context.nodes.rank:
            return
        self._uploader.wait()
        open_files = None if frozen is None else cache(partial(files_being_written, frozen))
        self._choose(Moment(self._looked_at, open_files, clean_exit, self._reported_ns()))
        if self._chosen and self._is_new(self._chosen, settled=clean_exit):
            self._progress.set(phase="saving")
            self._hand_over(self._chosen)
            self._uploader.finish(self._context.retry_timeout_s if patient else 0.0)

    def warn_if_nothing_saved(self) -> None:
        if self._context.spec.job.checkpointing is Checkpointing.NONE:
            return
        if self._progress.heartbeat.checkpoint_step is None and not self.saving:
            self._progress.warn(
                "The command has committed no checkpoint, so a preemption will lose everything. Have it save to "
                "$ORCH_CHECKPOINT_DIR and resume from there, or use orch.Loop or orch.OrchCallback.",
                "nothing saved",
            )

    def _list(self) -> Inventory:
        return list_saves(self._root, self._rules.marker, self._renames)

    def _choose(self, moment: Moment) -> None:
        with suppress(OSError):
            chosen = self._chooser.choose(self._list(), moment)
            if chosen and chosen != self._chosen:
                self._chosen, self._chosen_at = chosen, time.monotonic()
                if not self._progress.steps_seen and chosen.number and self._is_new(chosen):
                    self._progress.set(step=self._step_of(chosen))

    def _reported_ns(self) -> int:
        with suppress(OSError):
            stat = self._context.scratch.metrics_file.stat()
            return stat.st_mtime_ns if stat.st_size else 0
        return 0

    def _is_new(self, choice: Choice, settled: bool = False) -> bool:
        """A script that deletes its last save before it writes the next must not take ours with it."""
        last = self._committed
        if last is None:
            return True
        if choice.files.items() <= last.files.items():
            return False
        if choice.number and last.number:
            return choice.number.kind != last.number.kind or choice.number.value >= last.number.value
        settled |= time.monotonic() - self._chosen_at > FOLDER_QUIET_S
        tops = [{name.partition("/")[0] for name in each.files} for each in (choice, last)]
        return bool(choice.number) or not tops[0] < tops[1] or settled

    def _step_of(self, choice: Choice) -> int:
        """From its name, else as the script reported it, else by counting."""
        heartbeat, reported = self._progress.heartbeat, self._progress.steps_seen > 0
        last = heartbeat.checkpoint_step or 0
        if choice.number and not (choice.number.is_epoch and reported):
            return max(last, choice.number.value)
        return max(last, heartbeat.step) if reported else last + 1

    def _hand_over(self, choice: Choice) -> None:
        def committed(manifest: Manifest, took_s: float) -> None:
            self._committed, step = choice, max(manifest.step, self._progress.heartbeat.step)
            self._progress.add(uploaded_bytes=manifest.bytes)
            self._progress.set(step=step, checkpoint_step=manifest.step, checkpoint_bytes=manifest.bytes, save_s=took_s)

        self._progress.set(counts_saves=not (choice.number or self._progress.steps_seen))
        folder = self._context.scratch / f"staged-{secrets.token_hex(4)}"
        self._handed, staging = choice, Staging(self._root, choice, folder, self._progress.warn)
        step = self._step_of(choice)
        self._uploader.add(
            Staged(step, folder, committed, staging.fill, staging.confirm, ranking=self._ranked(step, choice))
        )

    def _ranked(self, step: int, choice: Choice) -> Ranking | None:
        """Only the losses of saved steps count. A script may report a step's before or after it saves."""
        if not choice.number or choice.number.is_epoch:  # Then the script may have reported later steps since.
            saved_at = max(stamp.modified_ns for stamp in choice.files.values()) / 1e9
            if (at_save := self._progress.eval_loss_at(saved_at)) is not None:
                self._ranking = self._ranking.after(step, at_save)
        for each in (*self._unranked, step):
            if (loss := self._progress.eval_losses.get(each)) is not None:
                self._ranking = self._ranking.after(each, loss)
        self._unranked = [*self._unranked[-1:], step]
        return self._ranking if self._ranking.evaluated_step else None
