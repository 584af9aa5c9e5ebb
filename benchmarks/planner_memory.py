"""Measures the peak memory of the real trainer on a CPU, for planner.py to compare with its estimates.

The peak is that of all live tensors, as tensor_memory.py counts them. Under ZeRO, one process plays rank 0 over
PyTorch's stand-in process group; DDP runs on real processes.
"""

import gc
import math
import multiprocessing
import os
import random
import sys
import tempfile
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
import transformers
from tensor_memory import LiveBytes
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers.core_model_loading import revert_weight_conversion

from orchestrator.data.prepared.reader import PackedData, PackedSequence
from orchestrator.models.config import quantisation
from orchestrator.recipe.schema import Recipe
from orchestrator.runs.records.offers import ExecutionConfig
from trainers.train.hardware import HOPPER, Hardware
from trainers.train.job import batcher_for, build_engine
from trainers.train.modeling import build, quantised, recomputation
from trainers.train.modeling.base import Base
from trainers.train.modeling.stored_weights import StoredWeights
from trainers.train.modeling.teacher import load_teacher
from trainers.train.objectives.base import Learner, create_objective
from trainers.train.standalone import sampled_batch
from trainers.train.step import accumulate_gradients

_FP8_BLOCK = 128


class Peaks(NamedTuple):
    """The GiB that one rank held at most."""

    step: float
    loading: float
    offloaded_activations: float


def measure(
    base: Base,
    recipe: Recipe,
    execution: ExecutionConfig,
    ranks: int = 1,
    *,
    fake: bool = False,
    teacher: Base | None = None,
    data: Callable[[], PackedData] | None = None,
) -> Peaks:
    """Returns the peaks of building the model and of its first steps. Each measurement runs in new processes.

    The steps read the first batch of what `data` returns, or else full sequences.
    """
    fork = multiprocessing.get_context("fork")
    processes = 1 if execution.zero_stage else ranks
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(processes, fork) as pool:
        peaks = [
            pool.submit(_peaks, base, recipe, execution, rank, ranks, fake, folder, teacher, data)
            for rank in range(processes)
        ]
        return max(peak.result() for peak in peaks)


def _peaks(
    base: Base,
    recipe: Recipe,
    execution: ExecutionConfig,
    rank: int,
    ranks: int,
    fake: bool,
    folder: str,
    teacher: Base | None,
    data: Callable[[], PackedData] | None,
) -> Peaks:
    os.dup2(2, 1)  # DeepSpeed prints to stdout, which is kept for the figures.
    warnings.simplefilter("ignore")
    transformers.logging.disable_progress_bar()
    if ranks > 1 or execution.zero_stage:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), MASTER_ADDR="127.0.0.1")
        os.environ.update(MASTER_PORT="0", GLOO_SOCKET_IFNAME="lo" if sys.platform == "linux" else "lo0")
        backend, store = ("fake", FakeStore()) if execution.zero_stage else ("gloo", dist.FileStore(f"{folder}/ranks"))
        dist.init_process_group(backend, store=store, rank=rank, world_size=ranks)
    live = LiveBytes(fake=fake, skip_products=execution.precision != "fp32")
    # The trainer takes the CPU for a GPU whose FlashAttention works, and that has pinned memory.
    hardware = Hardware(torch.device("cpu"), rank, ranks, HOPPER)
    build.flash_problem, recomputation.host_block = lambda *_, **__: None, live.host_block
    if not recipe.training.from_scratch and (recipe.training.quantised or execution.zero_stage == 3):
        base = _with_stand_in_files(base)
    with live:
        engine = build_engine(base, recipe.changed("train", fused_kernels=False), execution, hardware)
        prepared = data and data()
        batcher = batcher_for(engine, recipe, execution, hardware, prepared and prepared.image)
        # Attention is costliest over several examples, and linear attention over one.
        is_split = engine.model.packed and not base.setup.linear_attention
        batch = [_trained_sequence(recipe.data.seq_len, is_split)] * recipe.train.batch_size
        batch = prepared.batch(1, recipe.train.batch_size, 0) if prepared else batch
        learner, objective = Learner(engine, batcher, hardware), create_objective(recipe)
        if teacher:
            objective.teacher = load_teacher(teacher, engine.model, hardware.device)
        gc.collect()
        loading, live.peak = live.peak, live.now
        for step in range(1, 3 if execution.zero_stage == 3 else 2):  # ZeRO-3 learns in one step what to prefetch.
            if recipe.new_tokens:
                batch = sampled_batch(learner, recipe, random.Random(0))
            accumulate_gradients(learner, batch, seed=0, step=step, objective=objective)
            if not math.isfinite(engine.update()):
                raise RuntimeError("The update was skipped, and so its memory was not measured.")
    return Peaks(live.peak / 2**30, loading / 2**30, live.host_peak / 2**30)


@dataclass(frozen=True)
class _StoredTensor:
    """A tensor in a file. Reading it allocates memory, as copying it to a GPU does."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point

    def __getitem__(self, _):
        return torch.zeros(self.shape, dtype=self.dtype)


def _with_stand_in_files(base: Base) -> Base:
    """Returns a base that the trainer loads a layer at a time, from files that have the published names and formats."""
    model, stored = base.skeleton(torch.bfloat16), {}
    for name, tensor in revert_weight_conversion(model, model.state_dict()).items():
        *outer, inputs = tensor.shape or (1,)
        if quantisation(base.settings) == "mxfp4" and tensor.ndim == 3:
            experts, inputs, outputs = tensor.shape
            stored[f"{name}_blocks"] = (experts, outputs, inputs // 32, 16), torch.uint8
            stored[f"{name}_scales"] = (experts, outputs, inputs // 32), torch.uint8
        elif quantisation(base.settings) == "fp8" and name.endswith("proj.weight"):
            stored[name] = tensor.shape, torch.float8_e4m3fn
            stored[f"{name}_scale_inv"] = (outer[0] // _FP8_BLOCK, inputs // _FP8_BLOCK), torch.float32
        elif name not in model.all_tied_weights_keys:
            stored[name] = tensor.shape, tensor.dtype
    StoredWeights._files = dict.fromkeys(stored, "")
    StoredWeights._slices = lambda _, names: {name: _StoredTensor(*stored[name]) for name in names}
    quantised.DEQUANTISED_FORMATS = (*quantised.DEQUANTISED_FORMATS, None)  # transformers would want real files.
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # Other threads' tensors would not be counted.
    return replace(base, weights="stand-in")


def _trained_sequence(length: int, is_split: bool) -> PackedSequence:
    """Returns a sequence that is trained throughout, and that holds two examples if it is split."""
    first = length // 4 if is_split else 0
    positions = np.concatenate([np.arange(first), np.arange(length - first)])
    return PackedSequence(np.arange(length) % 200, positions > 0, positions)
