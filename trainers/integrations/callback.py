"""`orch.OrchCallback` gives transformers' Trainer and TRL checkpoints, resuming, metrics and preemption notices."""

import os
import shutil
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial, wraps
from pathlib import Path
from typing import Any

from transformers import TrainerCallback
from transformers.trainer_utils import get_last_checkpoint

from orchestrator.checkpoints.catalog import list_checkpoints
from orchestrator.checkpoints.manifest import Manifest
from orchestrator.checkpoints.ranking import Ranking
from orchestrator.checkpoints.script_files import restore_folder
from orchestrator.messages.errors import InputError
from orchestrator.runs.locate import StoreName
from trainers.integrations.standalone import STOPPED_EXIT_CODE, script_session
from trainers.runtime.ranks import Ranks
from trainers.runtime.uploader import StagedSave, Uploader, mirror_folder, ranking_of_checkpoint
from trainers.session.decisions import StepDecision
from trainers.session.link import LINK_VARIABLE
from trainers.session.session import Session

# This key marks the summary that Trainer logs after the last step, whose values are not that step's.
_SUMMARY_KEY = "train_runtime"


class OrchCallback(TrainerCallback):  # type: ignore[misc]
    """Connects a Trainer to orch: call `trainer.add_callback(OrchCallback(trainer))` before `trainer.train()`.

    The Trainer writes and reads its own checkpoints, so all that it can resume is resumed. The callback commits them,
    asks for more when the recipe or a notice calls for one, and has `train()` start from the latest. The options are
    those of `orch.Loop`.
    """

    def __init__(
        self,
        trainer: Any = None,
        *,
        store: StoreName = None,
        name: str | None = None,
        every_steps: int | None = None,
        every_minutes: float | None = None,
        keep: int | None = None,
    ) -> None:
        if trainer is None:
            raise InputError("OrchCallback needs the trainer to resume it: trainer.add_callback(OrchCallback(trainer))")
        _check_supported(trainer)
        self._trainer, self._train = trainer, trainer.train
        self._create_session = partial(
            script_session, store, name, every_steps=every_steps, every_minutes=every_minutes, keep=keep
        )
        self._pending: StepDecision | None = None  # This decision waits for the Trainer to write its checkpoint.
        # A save is extra if orch asked for it, and the Trainer's own settings did not.
        self._save_is_extra = self._train_called = self._training = False
        self._save_requested_at, self._tokens, self._saved_step = 0.0, 0, -1
        trainer.train = wraps(trainer.train)(lambda *args, **options: self._run(*args, **options))

    def _run(self, resume_from_checkpoint: Any = None, *args: Any, **options: Any) -> Any:
        """Replaces `trainer.train`, and runs it inside a session from the latest checkpoint."""
        if self._train_called:
            raise InputError("A run holds one training. Call train() once, and launch a second run for the next.")
        if self not in self._trainer.callback_handler.callbacks:
            self._trainer.add_callback(self)
        session = self._session = self._create_session().open()
        self._train_called = True
        try:
            session.checkpoints.saver, self._ranks = FolderSaver(session), Ranks()
            # `True` asks for the latest checkpoint in output_dir, and fails where there is none yet.
            fallback = None if resume_from_checkpoint is True else resume_from_checkpoint
            result = self._train(self._restore(session) or fallback, *args, **options)
        except BaseException as error:
            session.close(None if session.stopped else error)
            raise
        session.close()
        return result

    def _restore(self, session: Session) -> str | None:
        """Returns the checkpoint to resume from, or None. A worker has already restored the folder, on every node."""
        args = self._trainer.args
        if LINK_VARIABLE in os.environ:
            folder = Path(os.environ["ORCH_CHECKPOINT_DIR"])
        else:
            folder = Path(self._ranks.run_on_first(lambda: os.fsencode(self._download(session))).decode())
        latest = get_last_checkpoint(str(folder)) if folder.is_dir() else None
        if latest:
            session.checkpoints.ranking = Ranking.model_validate_json(
                self._ranks.run_on_first(lambda: _stored_ranking(session))
            )
        if latest and _tracks_best(args) and args.local_process_index == 0:
            # The Trainer looks for its best checkpoint in output_dir.
            for checkpoint in folder.glob("checkpoint-*"):
                if not (target := Path(args.output_dir, checkpoint.name)).exists():
                    mirror_folder(checkpoint, target, session.reporter.warn)
        self._ranks.any()
        return str(latest) if latest else None

    def _download(self, session: Session) -> Path:
        folder = session.scratch / "restored"
        store = session.retrying_store
        if manifest := restore_folder(store, session.spec.name, folder, session.attempt.id, session.reporter.warn):
            session.checkpoints.on_restore(manifest)
        return folder

    def on_train_begin(self, args: Any, state: Any, control: Any, train_dataloader: Any = None, **_: Any) -> None:
        batches = len(train_dataloader) if _has_length(train_dataloader) else 0
        steps_per_epoch = -(-batches // args.gradient_accumulation_steps) or None
        self._session.begin(state.global_step, state.max_steps, steps_per_epoch)
        self._tokens, self._training = state.num_input_tokens_seen, True
        if state.best_global_step and (best := _checkpoint_folder(args, state.best_global_step)).is_dir():
            state.best_model_checkpoint = str(best)
        # If it resumes inside an epoch, the Trainer would take one step too many.
        if state.global_step >= state.max_steps:
            control.should_training_stop = True
            self._trainer.get_batch_samples = lambda *_, **__: ([], None)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        tokens, self._tokens = state.num_input_tokens_seen - self._tokens, state.num_input_tokens_seen
        decision = self._session.decide(state.global_step, {"tokens": float(tokens)} if tokens else {})
        self._save_is_extra = not control.should_save
        if decision.save or (control.should_save and not decision.stop):
            self._pending, self._save_requested_at = replace(decision, save=decision.save or "due"), time.monotonic()
            control.should_save = True
            # A Trainer that resumes at an epoch's end would never make that epoch's evaluation.
            if decision.stop and args.eval_strategy == "epoch" and float(state.epoch).is_integer():
                control.should_evaluate = True
        elif not self._session.act(decision, lambda: None):
            raise SystemExit(STOPPED_EXIT_CODE)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._save_is_extra, self._save_requested_at = False, time.monotonic()
        if control.should_save and state.global_step == self._saved_step:
            # Writing this step again in place would change the files that are being uploaded.
            if args.should_save:
                shutil.rmtree(_checkpoint_folder(args, state.global_step), ignore_errors=True)
            self._ranks.any()

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        step, pending, self._pending = state.global_step, self._pending, None
        decision = pending if pending and pending.step == step else StepDecision(step, save="due")
        self._ranks.any()  # This barrier waits until every rank has written its files.
        steps = {step, state.best_global_step or step} if _tracks_best(args) else {step}
        folders = [
            _checkpoint_folder(args, saved_step)
            for saved_step in steps
            if _checkpoint_folder(args, saved_step).is_dir()
        ]
        self._saved_step = step
        if not self._session.act(decision, lambda: WrittenFolders(folders, time.monotonic() - self._save_requested_at)):
            raise SystemExit(STOPPED_EXIT_CODE)
        if self._save_is_extra and args.should_save and not _tracks_best(args) and decision.save != "last":
            # The script did not plan its disk space for extra saves.
            shutil.rmtree(_checkpoint_folder(args, step), ignore_errors=True)

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if self._train_called and _SUMMARY_KEY not in logs:  # An evaluation may come before `train()`.
            numbers = {name: float(value) for name, value in logs.items() if isinstance(value, int | float)}
            self._session.reporter.log(state.global_step, numbers)

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: dict[str, float], **_: Any) -> None:
        self._save_requested_at = time.monotonic()
        if (
            self._training
            and "eval_loss" in metrics
            and self._session.checkpoints.record_eval_loss(state.global_step, metrics["eval_loss"])
        ):
            self._save_is_extra, control.should_save = self._save_is_extra or not control.should_save, True

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._training = False

    def on_prediction_step(self, *_: Any, **__: Any) -> None:
        if self._train_called:
            self._session.reporter.keep_alive()


def _check_supported(trainer: Any) -> None:
    args = trainer.args
    if args.save_only_model:
        raise InputError("A checkpoint without the optimizer cannot resume training. Set save_only_model=False.")
    several_nodes = args.world_size > int(os.environ.get("LOCAL_WORLD_SIZE", args.world_size))
    if several_nodes and (trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled):
        raise InputError(
            "OrchCallback commits node 0's files only, so it cannot save state sharded over several nodes."
        )


def _tracks_best(args: Any) -> bool:
    """Returns whether the Trainer tracks a best checkpoint, which it then expects to find in output_dir."""
    return bool(args.load_best_model_at_end or args.metric_for_best_model)


def _stored_ranking(session: Session) -> bytes:
    store, run = session.retrying_store, session.spec.name
    latest = list_checkpoints(store, run)[-1:]
    return (ranking_of_checkpoint(store, run, latest[0]) if latest else Ranking()).model_dump_json().encode()


def _checkpoint_folder(args: Any, step: int) -> Path:
    return Path(args.output_dir, f"checkpoint-{step}")


def _has_length(loader: Any) -> bool:
    try:
        return len(loader) > 0
    except TypeError:
        return False


@dataclass(frozen=True)
class WrittenFolders:
    """Describes a checkpoint that the Trainer has just written."""

    folders: Sequence[Path]
    took_s: float  # Writing the folders held training up for this long.


class FolderSaver(Uploader):
    """Commits the Trainer's folders, as a session's Saver. Only rank 0 has anything to do."""

    retry_due = False  # The uploader keeps the files, and so retries by itself.

    def __init__(self, session: Session) -> None:
        super().__init__(session.store, session.spec, session.attempt.id, session.reporter.warn)
        self._session = session
        self.save_s: float | None = None
        self.stall_s = 0.0
        self.ranking: Ranking | None = None

    @property
    def moved_bytes(self) -> int:
        """Returns a number that changes during an upload. Each request has a time limit, so an upload cannot hang."""
        return time.monotonic_ns() if self.busy else 0

    def save(self, step: int, state: WrittenFolders, force: bool = False) -> bool:
        self.stall_s = state.took_s
        if self._session.rank == 0:
            try:
                staging = self._stage(state.folders, self._session.scratch)
            except OSError:  # The scratch disk is full. Beside the Trainer's own folder, hard links need no room.
                staging = self._stage(state.folders, state.folders[0].parent)
            since = time.monotonic() - state.took_s
            self.add(StagedSave(step, staging, self._on_commit, since=since, ranking=self.ranking))
        return True

    def save_durably(self, step: int, state: WrittenFolders, retry_timeout_s: float) -> None:
        self.save(step, state)
        self.finish(retry_timeout_s)

    def _stage(self, folders: Sequence[Path], parent: Path) -> Path:
        staging = Path(tempfile.mkdtemp(prefix=".staged-", dir=parent))
        try:
            for folder in folders:
                mirror_folder(folder, staging / folder.name, self._session.reporter.warn)
        except OSError:
            shutil.rmtree(staging, ignore_errors=True)
            raise
        return staging

    def _on_commit(self, manifest: Manifest, took_s: float) -> None:
        self.save_s = took_s + self.stall_s
        self._session.checkpoints.on_commit(manifest)
