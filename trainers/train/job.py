"""Builds everything that a rank trains with from the run's spec, and restores the latest checkpoint."""

import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from functools import partial

import torch
import transformers

from orchestrator.checkpoints.catalog import latest_step
from orchestrator.data.prepared.reader import PackedData
from orchestrator.data.prepared.shards import StoredImage
from orchestrator.messages.errors import OrchError
from orchestrator.models.download import download_model, received_bytes, with_retries
from orchestrator.models.footprint import FP8_MULTIPLE
from orchestrator.recipe.schema import Recipe
from orchestrator.runs.parallel_layout import ParallelLayout
from orchestrator.runs.records.offers import ExecutionConfig
from orchestrator.storage.folder_sync import folder_bytes
from trainers.checkpoint.state import Piece, SavedState, State
from trainers.export.blueprint import Blueprint, Origin
from trainers.export.run_folders import RunFolders
from trainers.session.session import Session
from trainers.train.batches import MicroBatcher
from trainers.train.feed import BatchFeed
from trainers.train.gpu_check import check_gpus, require_cuda
from trainers.train.hardware import Hardware, join_ranks, resolve_execution, used_memory_mib
from trainers.train.images.loader import ImageLoader
from trainers.train.length import End
from trainers.train.modeling.base import Base, find_base
from trainers.train.modeling.build import build_model, stored_buffers
from trainers.train.objectives.base import Learner, TrainingObjective, create_objective
from trainers.train.optimizer.adamw import Schedule
from trainers.train.parallel.engine import WEIGHTS_PREFIX, DataParallelEngine, Engine, OptimizerCounters
from trainers.train.parallel.zero import ZeroEngine, start_deepspeed


@dataclass(frozen=True)
class TrainingJob:
    recipe: Recipe
    hardware: Hardware
    engine: Engine
    batcher: MicroBatcher
    schedule: Schedule
    feed: BatchFeed
    objective: TrainingObjective
    origin: Origin
    end: End  # The run goes no further than this, whatever its limits allow.
    load_s: float  # Building the model took this long.
    # This is the restored step, if the run had ended there before it was extended with more steps.
    previous_last_step: int | None = None

    @property
    def learner(self) -> Learner:
        return Learner(self.engine, self.batcher, self.hardware)

    def state(self, step: int) -> State:
        """Returns what a checkpoint holds. The schedule, dropout and data order follow from the step and `extra`."""
        extra: dict[str, object] = {
            "optimizer": self.engine.counters()._asdict(),
            "schedule": asdict(self.schedule),
            "seed": self.recipe.train.seed,
            "sequences_read": step * self.recipe.batch_size,
            "blueprint": self.origin.blueprint.to_json(),
        }
        extra |= {"objective": state} if (state := self.objective.state()) else {}
        buffers = [Piece(WEIGHTS_PREFIX + name, buffer) for name, buffer in stored_buffers(self.engine.model).items()]
        return State(self.engine.pieces(), extra, buffers)

    def whole_weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        yield from self.engine.whole_weights()
        yield from stored_buffers(self.engine.model).items()


def set_up(session: Session) -> tuple[TrainingJob, int]:
    """Returns the job, and the number of steps that it has already done."""
    spec, execution = session.spec, session.attempt.candidate.execution
    assert spec.data and spec.total_steps
    transformers.logging.disable_progress_bar()
    recipe = spec.recipe
    require_cuda(session.attempt.candidate)
    uses_deepspeed = ParallelLayout.of(execution).uses_deepspeed
    hardware = join_ranks(deterministic=recipe.train.deterministic, needs_group=uses_deepspeed)
    if (link_gb_s := check_gpus(hardware, session.attempt.candidate)) and hardware.rank == 0:
        print(f"The {hardware.ranks} ranks exchange {link_gb_s:.3g} GB/s.", flush=True)
    execution = resolve_execution(execution, recipe, hardware, spec.setup)
    session.reporter.set_execution(execution)
    session.checkpoints.checkpointer.prefetch()

    session.reporter.set_phase("downloading")
    data = PackedData(session.retrying_store, spec.data, session.download_cache, session.reporter.add_downloaded_bytes)
    tokenizer_files = data.tokenizer_files()
    stop_tokens = spec.data.stop_tokens
    feed = BatchFeed(recipe, data, spec.total_steps, setup=spec.setup)
    objective = create_objective(recipe)
    objective.load(session, feed, hardware)
    # A checkpoint of a whole model replaces every weight, so the original ones need not be downloaded.
    may_skip = not (recipe.training.adapter or objective.needs_starting_weights)
    skips_base_weights = may_skip and _has_checkpoint(session, hardware)
    downloads_weights = not (skips_base_weights or spec.smoke or recipe.training.from_scratch)
    base = _fetch_base(session, tokenizer_files, weights=downloads_weights)
    origin = Origin(
        recipe, Blueprint.of(base, execution.precision or "fp32"), base, tokenizer_files, stop_tokens, not base.weights
    )
    load_began_at = time.monotonic()
    with session.reporter.alive_while_changing(used_memory_mib):
        loaded = replace(base, weights=None, unloaded_weights=base.weights) if skips_base_weights else base
        engine = build_engine(loaded, recipe, execution, hardware)
    load_s = time.monotonic() - load_began_at
    for note in engine.model.notes if hardware.rank == 0 else ():
        session.reporter.warn(note)
    batcher = batcher_for(engine, recipe, execution, hardware, data.image)
    feed = replace(feed, text_config=engine.model.lm.config.get_text_config().to_dict())
    objective.prepare(session, feed, Learner(engine, batcher, hardware), base)
    schedule = Schedule.of(recipe, spec.total_steps, from_zero=spec.derived is None)
    end = objective.prepared_until or End(spec.total_steps, "data" if recipe.train.has_auto_steps else "steps")
    job = TrainingJob(recipe, hardware, engine, batcher, schedule, feed, objective, origin, end, load_s)

    def restore_target(saved: SavedState) -> State:
        engine.optimizer_state.expect(saved.tensors)
        return job.state(0)

    restored = session.checkpoints.restore(restore_target)
    if restored:
        engine.after_restore(OptimizerCounters(**restored.extra["optimizer"]))
        objective.restore(restored.extra.get("objective", {}))
        if restored.step == restored.extra["schedule"]["total_steps"]:
            job = replace(job, previous_last_step=restored.step)
    elif skips_base_weights:
        raise OrchError(f"The checkpoints of {spec.name} vanished while it started. See: orch checkpoints {spec.name}")
    session.checkpoints.checkpointer.warm(job.state(0))
    return job, restored.step if restored else 0


def _fetch_base(session: Session, tokenizer_files: Mapping[str, bytes], *, weights: bool) -> Base:
    spec, recipe = session.spec, session.spec.recipe
    assert spec.data
    folders = RunFolders(session.retrying_store, spec, session.scratch, session.reporter.add_downloaded_bytes)
    with session.reporter.alive_while_changing(
        lambda: (folder_bytes(session.scratch), received_bytes(str(recipe.model)))
    ):
        where = str(session.uploaded_folder("model") or recipe.model) if spec.smoke else folders.base()
        download_model(where, recipe.revision, weights=weights)
        find = partial(find_base, smoke=spec.smoke, setup=spec.setup, stop_tokens=spec.data.stop_tokens)
        base = with_retries(where, partial(find, recipe, where, tokenizer_files))
        # The starting adapter is fetched even if a checkpoint will replace it, since reference scores need it.
        return replace(base, adapter=folders.first_adapter()) if recipe.training.adapter else base


def _has_checkpoint(session: Session, hardware: Hardware) -> bool:
    return hardware.any(hardware.rank == 0 and latest_step(session.retrying_store, session.spec.name) is not None)


def batcher_for(
    engine: Engine,
    recipe: Recipe,
    execution: ExecutionConfig,
    hardware: Hardware,
    read_image: Callable[[StoredImage], bytes] | None = None,
) -> MicroBatcher:
    images = ImageLoader(tower.pixels, read_image) if (tower := engine.model.tower) and read_image else None
    size, multiple_of = execution.micro_batch_size or 1, FP8_MULTIPLE if execution.precision == "fp8" else 1
    layout, sides = ParallelLayout.of(execution, hardware.ranks), recipe.training.objective.sides
    return MicroBatcher(size, hardware.device, layout, hardware.rank, engine.model.packed, multiple_of, sides, images)


def build_engine(base: Base, recipe: Recipe, execution: ExecutionConfig, hardware: Hardware) -> Engine:
    """Returns the model with its optimizer, ready for `step.accumulate_gradients`."""
    layout = ParallelLayout.of(execution, hardware.ranks)
    if not layout.uses_deepspeed:
        return DataParallelEngine(build_model(base, recipe, execution, hardware), recipe, execution, hardware)
    accelerator = start_deepspeed(recipe, execution, hardware, base.skeleton().num_parameters())
    return ZeroEngine(build_model(base, recipe, execution, hardware), recipe, accelerator, execution, hardware)
