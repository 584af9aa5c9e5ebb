"""The training loop of every method. Starting and resuming are the same path through it."""

import math
import os
import time
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import NoReturn

import torch
from safetensors import SafetensorError

from orchestrator.background import in_background
from orchestrator.data.reader import Packed
from orchestrator.errors import OrchError
from orchestrator.runs import checkup
from trainers.checkpoint import State
from trainers.exports.folder import write_checked
from trainers.session.session import Session
from trainers.train.checkup import check_up
from trainers.train.hardware import held_mib
from trainers.train.job import TrainingJob, set_up
from trainers.train.step import accumulate_gradients, evaluate, weights_are_sound


def train(session: Session) -> None:
    job, done = set_up(session)
    engine, settings, total_steps = job.engine, job.recipe.train, job.schedule.total_steps
    if os.environ.get(checkup.VARIABLE) and not done and job.hardware.rank == 0:
        print(checkup.as_line(check_up(job.hardware)), flush=True)
    session.begin(done, total_steps, job.feed.steps_per_epoch)
    if not session.spec.times_steps:
        _evaluate_if_due(session, job, done)  # An attempt may have died between this step's save and its evaluation.

    for step, batch, waited_s in _batches(job, range(done + 1, total_steps + 1)):
        share = accumulate_gradients(engine, job.dealer, batch, seed=settings.seed, step=step, objective=job.objective)
        loss = float(job.hardware.sum(share))
        if not math.isfinite(loss):
            _diverged(session, f"The loss is not finite at step {step} ({loss})")

        engine.set_rate(job.schedule.rate(step))
        session.before_update()
        grad_norm = engine.update()
        # fp16 answers an overflow by skipping the update and halving its scale, for as long as it can.
        if not math.isfinite(grad_norm) and (engine.counters().loss_scale or 0) <= 1:
            _diverged(session, f"The gradient is not finite at step {step}")

        metrics = {
            "loss": loss,
            "learning_rate": job.schedule.rate(step),
            "grad_norm": grad_norm,
            "tokens": sum(len(sequence.tokens) for sequence in batch),
            "data_wait_s": waited_s,
            **job.objective.figures(job.hardware),
        }
        if not session.after_step(step, metrics, partial(_sound_state, session, job, batch, step)):
            return
        _evaluate_if_due(session, job, step)

    _deliver(session, job)


def _batches(job: TrainingJob, steps: range) -> Iterator[tuple[int, list[Packed], float]]:
    """Each step's global batch and the wait for it. The next one is read meanwhile."""
    coming = None
    for step in steps:
        asked_at = time.monotonic()
        batch = coming.result() if coming else job.feed.batch(step)
        coming = in_background(job.feed.batch, step + 1) if step + 1 in steps else None
        yield step, batch, time.monotonic() - asked_at


def _sound_state(session: Session, job: TrainingJob, batch: list[Packed], step: int) -> State:
    """A step's loss comes before its update, so it cannot vouch for the weights that are about to be saved."""
    if not weights_are_sound(job.engine, job.dealer, job.hardware, batch):
        _diverged(session, f"The weights or their loss are huge or not finite at step {step}")
    return job.state(step)


def _diverged(session: Session, what: str) -> NoReturn:
    """Every rank sees the same values, so they stop together."""
    session.wait_for_save()  # For a sound checkpoint that is still in flight.
    raise OrchError(
        f"{what}. That step was not saved, and earlier checkpoints are untouched. "
        "Lower train.learning_rate or raise train.warmup_steps; in fp16, try bf16."
    )


def _evaluate_if_due(session: Session, job: TrainingJob, step: int) -> None:
    counts: Counter[str] = Counter()

    def batches(source: str, places: range) -> Iterator[list[Packed]]:
        for batch in job.feed.eval_batches(places):
            session.alive()
            counts[source] += job.objective.count(batch)
            yield batch

    last, held_out = job.schedule.total_steps, job.feed.held_out()
    if not held_out or (step != last and step % (job.recipe.train.eval_every_steps or last)):
        return
    losses = {
        source: evaluate(job.engine, job.dealer, job.hardware, batches(source, places), job.objective)
        for source, places in held_out.items()
    }
    whole = sum(loss * (counts[source] / max(1, counts.total())) for source, loss in losses.items())
    more = {f"eval_{name}": value for name, value in job.objective.figures(job.hardware).items()}
    if job.recipe.data and job.recipe.data.mix:
        more |= {f"eval_loss/{source}": loss for source, loss in losses.items()}
    if step:
        session.log(step, {"eval_loss": whole, **more})
    elif math.isfinite(whole):
        session.began_with(whole)


def _deliver(session: Session, job: TrainingJob) -> None:
    """From the live weights, which saves downloading the last checkpoint again."""

    def weights() -> Iterator[tuple[str, torch.Tensor]]:
        for named in job.whole_weights():
            session.alive()
            yield named

    session.phase("exporting")
    gathered, failure = weights(), None
    if job.hardware.rank == 0:
        folder = session.scratch / "export"
        try:
            with session.alive_while_changing(held_mib):  # Checking it loads layers again.
                print(write_checked(folder, job.origin, gathered), flush=True)
            session.deliver(folder)
        except (OrchError, OSError, SafetensorError) as error:
            failure = error
    for _ in gathered:  # Gathering them takes every rank.
        pass
    session.settle()  # Without an export, the last checkpoint is all that the run has to show.
    if failure:
        raise failure
