"""The training loop of every method. Starting and resuming are the same path through it."""

import math
import os
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import NoReturn

import torch
from safetensors import SafetensorError

from orchestrator.data.prepared.reader import PackedSequence
from orchestrator.evaluation.samples import learnt_sequences
from orchestrator.messages.errors import OrchError
from orchestrator.runs import checkup
from orchestrator.system.threads import in_background
from trainers.checkpoint.reader import read_tensors
from trainers.checkpoint.state import State
from trainers.export.folder import write_checked
from trainers.session.decisions import StepDecision
from trainers.session.session import Session
from trainers.train.checkup import check_up
from trainers.train.hardware import used_memory_mib
from trainers.train.job import TrainingJob, set_up
from trainers.train.objectives.base import Batch, Interrupted, SamplingFailed
from trainers.train.pacing import Pacer
from trainers.train.parallel.engine import WEIGHTS_PREFIX
from trainers.train.step import accumulate_gradients, evaluate, weights_are_healthy


def train(session: Session) -> None:
    job, step = set_up(session)
    with closing(job.objective):
        try:
            last_step = _train_from(session, job, step)
        except Interrupted:
            return
    if last_step is not None:
        _export_result(session, job, last_step)


def _train_from(session: Session, job: TrainingJob, step: int) -> int | None:
    """Returns the run's last step, or None if the job was stopped before it."""
    if os.environ.get(checkup.ENV_VARIABLE) and not step and job.hardware.rank == 0:
        print(checkup.to_log_line(check_up(job.hardware)), flush=True)
    session.begin(step, job.end.step, job.feed.steps_per_epoch)
    pacer = Pacer(session, job)
    # An attempt may have died between this step's save and its evaluation.
    with _saving_if_broken_off(session, step, None):
        eval_loss = None if session.spec.is_bench_trial else _evaluate_if_due(session, job, pacer, step)
    if eval_loss is not None:
        session.checkpoints.record_eval_loss(step, eval_loss)
    pacer.advance(step, stops_early=_cools_down_early(session))

    batches = _batches(job, range(step + 1, job.end.step + 1))
    state: Callable[[], State] | None = None
    while step < pacer.last_step and not _stops_at_once(session):
        began_at = time.monotonic()
        step, batch, waited_s = next(batches)
        with _saving_if_broken_off(session, step - 1, state):
            answered = job.objective.answered(batch, step)
        metrics = _take_step(session, job, answered, step, pacer.rate(step)) | {"data_wait_s": waited_s}
        state = partial(_checked_state, session, job, batch, step)
        if not session.after_step(step, metrics, state):
            return None
        pacer.record_step(time.monotonic() - began_at)
        _evaluate_and_keep(session, job, pacer, step, state)
    return step


@contextmanager
def _saving_if_broken_off(session: Session, step: int, state: Callable[[], State] | None) -> Iterator[None]:
    """Saves this step if the sampling after it is interrupted or fails. Without a `state`, it needs no save."""
    try:
        yield
    except Interrupted:
        session.stop_after(step, state)
        raise
    except SamplingFailed:
        if state:
            session.checkpoints.save_now(StepDecision(step, save="last"), state)
        session.checkpoints.finish()
        raise


def _take_step(session: Session, job: TrainingJob, batch: Batch, step: int, rate: float) -> dict[str, float]:
    """Updates the weights, and returns the step's metrics."""
    engine = job.engine
    rank_loss = accumulate_gradients(job.learner, batch, seed=job.recipe.train.seed, step=step, objective=job.objective)
    loss = float(job.hardware.sum(rank_loss))
    if not math.isfinite(loss):
        _raise_diverged(session, f"The loss is not finite at step {step} ({loss})")

    engine.set_rate(rate)
    session.checkpoints.before_update()
    grad_norm = engine.update()
    # fp16 answers an overflow by skipping the update and halving its scale, for as long as it can.
    if not math.isfinite(grad_norm) and (engine.counters().loss_scale or 0) <= 1:
        _raise_diverged(session, f"The gradient is not finite at step {step}")
    return {
        "loss": loss,
        "learning_rate": rate,
        "grad_norm": grad_norm,
        "tokens": sum(len(sequence.tokens) for sequence in batch),
        **job.objective.take_metrics(job.hardware),
    }


def _evaluate_and_keep(session: Session, job: TrainingJob, pacer: Pacer, step: int, state: Callable[[], State]) -> None:
    """Evaluates a step if that is due, and saves it if it is the best, the last at the full rate, or an early end."""
    with _saving_if_broken_off(session, step, state):
        checkpoints, eval_loss = session.checkpoints, _evaluate_if_due(session, job, pacer, step)
    is_unsaved_best = eval_loss is not None and checkpoints.record_eval_loss(step, eval_loss)
    pacer.advance(step, stops_early=_cools_down_early(session))
    precedes_cooldown = step == pacer.cooldown.after_step
    if is_unsaved_best or precedes_cooldown:
        checkpoints.save_now(StepDecision(step, save="best"), state)
    # Early stopping may make the best step the run's result, and a run that is extended goes on from the other.
    if precedes_cooldown or (job.recipe.train.early_stop and checkpoints.ranking.best_step == step):
        checkpoints.ensure_committed(step, state)
    if _stops_at_once(session):
        checkpoints.save_now(StepDecision(step, save="last"), state)


def _has_stopped_improving(session: Session) -> bool:
    return session.checkpoints.ranking.since_best >= (session.spec.recipe.train.early_stop or math.inf)


def _cools_down_early(session: Session) -> bool:
    return session.spec.recipe.train.has_auto_steps and _has_stopped_improving(session)


def _stops_at_once(session: Session) -> bool:
    """Returns whether early stopping ends the run here. One with `steps: auto` cools down, and so does its repeat."""
    settings = session.spec.recipe.train
    return not (settings.has_auto_steps or settings.cooldown) and _has_stopped_improving(session)


def _batches(job: TrainingJob, steps: range) -> Iterator[tuple[int, list[PackedSequence], float]]:
    """Yields each step, its global batch and the seconds spent waiting for it. The next batch is read meanwhile."""

    def read(step: int) -> list[PackedSequence]:
        job.batcher.prefetch(batch := job.feed.batch(step))
        return batch

    next_batch = None
    for step in steps:
        asked_at = time.monotonic()
        batch = next_batch.result() if next_batch else job.feed.batch(step)
        next_batch = in_background(read, step + 1) if step + 1 in steps else None
        yield step, batch, time.monotonic() - asked_at


def _checked_state(session: Session, job: TrainingJob, batch: list[PackedSequence], step: int) -> State:
    """Checks the weights and returns the state to save. The step's loss is no check, as it precedes the update."""
    if not weights_are_healthy(job.learner, batch):
        _raise_diverged(session, f"The weights or their loss are huge or not finite at step {step}")
    return job.state(step)


def _raise_diverged(session: Session, problem: str) -> NoReturn:
    """Ends the run with an error. Every rank sees the same values, so they all stop together."""
    session.checkpoints.wait_for_save()  # An earlier, healthy checkpoint may still be uploading.
    raise OrchError(
        f"{problem}. That step was not saved, and earlier checkpoints are untouched. "
        "Lower train.learning_rate or raise train.warmup_steps; in fp16, try bf16."
    )


def _evaluate_if_due(session: Session, job: TrainingJob, pacer: Pacer, step: int) -> float | None:
    """Returns the held-out loss, which is the same on every rank."""

    def batches(indices: range) -> Iterator[list[PackedSequence]]:
        for batch in job.feed.eval_batches(indices):
            session.reporter.keep_alive()
            yield batch

    last_step, held_out = pacer.last_step, job.feed.held_out()
    if not held_out or (
        step not in (last_step, job.previous_last_step) and step % (job.recipe.train.eval_every_steps or last_step)
    ):
        return None
    began_at = time.monotonic()
    losses = {source: evaluate(job.learner, batches(indices), job.objective) for source, indices in held_out.items()}
    pacer.record_evaluation(time.monotonic() - began_at)
    items = max(1, sum(loss.items for loss in losses.values()))
    eval_loss = sum(loss.mean * (loss.items / items) for loss in losses.values())
    metrics = {f"eval_{name}": value for name, value in job.objective.take_metrics(job.hardware).items()}
    if job.recipe.data and job.recipe.data.mix:
        metrics |= {f"eval_loss/{source}": loss.mean for source, loss in losses.items()}
    if step:
        session.reporter.log(step, {"eval_loss": eval_loss, **metrics})
    elif math.isfinite(eval_loss):
        session.reporter.set_initial_eval_loss(eval_loss)
    return eval_loss


def _export_result(session: Session, job: TrainingJob, step: int) -> None:
    """Exports the weights in memory, or the best checkpoint if early stopping chose an earlier step."""

    def reporting_progress(weights: Iterator[tuple[str, torch.Tensor]]) -> Iterator[tuple[str, torch.Tensor]]:
        for name_and_weight in weights:
            session.reporter.keep_alive()
            yield name_and_weight

    session.reporter.set_phase("exporting")
    uses_earlier_step = bool(job.recipe.train.early_stop) and session.checkpoints.ranking.best_step not in (None, step)
    if uses_earlier_step:
        session.checkpoints.wait_for_save()
    gathered, failure = reporting_progress(iter(()) if uses_earlier_step else job.whole_weights()), None
    if job.hardware.rank == 0:
        folder = session.scratch / "export"
        try:
            with session.reporter.alive_while_changing(used_memory_mib):  # Checking the export loads layers again.
                weights = reporting_progress(_best_weights(session)) if uses_earlier_step else gathered
                sample = learnt_sequences(session.retrying_store, session.spec, step, job.feed.batch(1))
                print(write_checked(folder, replace(job.origin, sample=sample), weights), flush=True)
            session.deliver(folder)
        except (OrchError, OSError, SafetensorError) as error:
            failure = error
    for _ in gathered:  # Every rank must take part in gathering the weights.
        pass
    session.checkpoints.finish()  # Without an export, the last checkpoint is all that the run has to show.
    if failure:
        raise failure


def _best_weights(session: Session) -> Iterator[tuple[str, torch.Tensor]]:
    if (best := session.checkpoints.best_checkpoint()) is None:
        raise OrchError(f"The best steps have lost their checkpoints. See: orch checkpoints {session.spec.name}")
    if best.step != session.checkpoints.ranking.best_step:
        session.reporter.warn(
            f"Step {session.checkpoints.ranking.best_step} was the best, but was not stored. Step {best.step} is next."
        )
    session.reporter.set_result(best.step, dict(session.checkpoints.ranking.lowest)[best.step])
    for name, tensor in read_tensors(session.retrying_store, best, WEIGHTS_PREFIX):
        session.reporter.add_downloaded_bytes(tensor.nbytes)
        yield name.removeprefix(WEIGHTS_PREFIX), tensor
