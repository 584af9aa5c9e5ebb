"""Measures the peak memory of the real trainer's steps on a CPU, for planner.py to compare with its estimates.

The peak is that of all live tensors. Large models run on fake tensors, which have shapes and no data. Real ones
skip the arithmetic of their 16-bit matrix products, which takes a CPU minutes and leaves memory as it is. Under
ZeRO, one process plays rank 0 over PyTorch's stand-in process group; DDP runs on real processes.
"""

import gc
import multiprocessing
import os
import sys
import tempfile
import warnings
import weakref
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
import transformers
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from orchestrator.data.prepared.reader import PackedSequence
from orchestrator.recipe.schema import Recipe
from orchestrator.runs.records.offers import ExecutionConfig
from trainers.train.hardware import Hardware
from trainers.train.job import batcher_for, build_engine
from trainers.train.modeling.base import Base
from trainers.train.objectives.base import create_objective
from trainers.train.step import accumulate_gradients

_MATRIX_PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default, torch.ops.aten.mm.out)


class LiveBytes(TorchDispatchMode):
    """Counts each storage from the first operation that touches it until it is freed."""

    def __init__(self, *, skip_products: bool) -> None:
        super().__init__()
        self.now = self.peak = 0
        self._skip_products = skip_products
        self._sizes: dict[int, int] = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if self._skip_products and func in _MATRIX_PRODUCTS:
            left, right = args[-2:]
            result = (
                kwargs["out"].zero_() if kwargs.get("out") is not None else left.new_zeros(len(left), right.shape[1])
            )
        else:
            result = func(*args, **kwargs)
        for tensor in tree_leaves((args, result)):
            if isinstance(tensor, torch.Tensor) and tensor.device.type != "meta":
                self._count(tensor.untyped_storage())
        self.peak = max(self.peak, self.now)
        return result

    def _count(self, storage: torch.UntypedStorage) -> None:
        if id(storage) not in self._sizes:
            weakref.finalize(storage, self._forget, id(storage))
        self.now += storage.nbytes() - self._sizes.get(id(storage), 0)
        self._sizes[id(storage)] = storage.nbytes()

    def _forget(self, key: int) -> None:
        self.now -= self._sizes.pop(key)


def measure_gib(
    config: dict, recipe: Recipe, execution: ExecutionConfig, ranks: int = 1, *, fake: bool = False
) -> float:
    """Returns the peak memory over the first training steps. Each measurement runs in new processes."""
    fork = multiprocessing.get_context("fork")
    processes = 1 if execution.zero_stage else ranks
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(processes, fork) as pool:
        peaks = [
            pool.submit(_peak_bytes, config, recipe, execution, rank, ranks, fake, folder) for rank in range(processes)
        ]
        return max(peak.result() for peak in peaks) / 2**30


def _peak_bytes(
    config: dict, recipe: Recipe, execution: ExecutionConfig, rank: int, ranks: int, fake: bool, folder: str
) -> int:
    os.dup2(2, 1)  # DeepSpeed prints to stdout, which is kept for the figures.
    warnings.simplefilter("ignore")
    transformers.logging.disable_progress_bar()
    if ranks > 1 or execution.zero_stage:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), MASTER_ADDR="127.0.0.1")
        os.environ.update(MASTER_PORT="0", GLOO_SOCKET_IFNAME="lo" if sys.platform == "linux" else "lo0")
        backend, store = ("fake", FakeStore()) if execution.zero_stage else ("gloo", dist.FileStore(f"{folder}/ranks"))
        dist.init_process_group(backend, store=store, rank=rank, world_size=ranks)
    hardware = Hardware(torch.device("cpu"), rank, ranks)
    live = LiveBytes(skip_products=not fake and execution.precision != "fp32")
    with ExitStack() as modes:
        if fake:
            modes.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
            # Fake weights cannot be converted. PEFT only casts its fp32 adapters down and back up again.
            modes.enter_context(mock.patch.object(torch.nn.Module, "to", lambda module, *_, **__: module))
        modes.enter_context(live)
        engine = build_engine(Base(config), recipe, execution, hardware)
        batcher = batcher_for(engine, recipe, execution, hardware)
        batch = [_costliest_sequence(recipe.data.seq_len, engine.model.packed)] * recipe.train.batch_size
        gc.collect()
        # The peak so far is dropped: a real run loads its weights, whereas this one initialises them at random.
        live.peak = live.now
        for step in range(1, 3 if execution.zero_stage == 3 else 2):  # ZeRO-3 learns in one step what to prefetch.
            accumulate_gradients(engine, batcher, batch, seed=0, step=step, objective=create_objective(recipe))
            if fake:
                engine.optimizer.step()  # The engine's own update reads the gradient's norm, which has no value here.
            else:
                engine.update()
    return live.peak


def _costliest_sequence(length: int, packed: bool) -> PackedSequence:
    """Returns a sequence that is trained throughout, and that holds two examples if the model takes packed input."""
    first = length // 4 if packed else 0
    positions = np.concatenate([np.arange(first), np.arange(length - first)])
    return PackedSequence(np.arange(length) % 200, positions > 0, positions)
