"""Tests the trainer's code for GPU machines, as far as it can run on a CPU."""

import json
import os
import subprocess
import sys
import threading
import warnings
from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from orchestrator.recipe.load import read_stored
from orchestrator.runs.records.offers import Candidate, ExecutionConfig, Offer
from orchestrator.system import resources
from tests.conformance.checkpoints import write_checkpoint
from tests.conformance.table import ROOT
from tests.tiny import LAYERS
from tests.trainers.train.builders import CPU, LEANEST, TinyTrainer, base_in, recipe_for, uneven_batch
from trainers.session.failures import BadHost, outcome_of
from trainers.train import gpu_check
from trainers.train.hardware import Hardware, uses_flash
from trainers.train.kernels import attention, flash
from trainers.train.modeling import stored_weights
from trainers.train.step import accumulate_gradients
from trainers.worker.commands import torch_defaults

RENTED = Candidate(offer=Offer(provider="aws", gpu="H100", gpu_count=8))
FAKE_AMPERE = Hardware(torch.device("cpu"), capability=(8, 0))
ERROR_802 = (
    "CUDA initialization: Unexpected error from cudaGetDeviceCount(). Did you run some cuda functions before calling "
    "NumCudaDevices() that might have already set an error? Error 802: system not yet initialized"
)


def test_a_rented_gpu_machine_never_trains_on_its_cpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: warnings.warn(ERROR_802, stacklevel=1))
    with pytest.raises(BadHost, match=r"can use 0 of 8 GPUs.*Error 802") as caught:
        gpu_check.require_cuda(RENTED)
    assert outcome_of(caught.value).kind == "bad_host"
    gpu_check.require_cuda(Candidate(offer=Offer(provider="local")))


def test_a_kernel_that_hangs_or_computes_wrongly_is_a_bad_host(monkeypatch):
    assert gpu_check.check_gpus(CPU, RENTED) is None
    products = iter([torch.zeros(1), torch.ones(1)])
    monkeypatch.setattr(torch.Tensor, "__matmul__", lambda *_: next(products))
    with pytest.raises(BadHost, match="wrong result"):
        gpu_check.check_gpus(CPU, RENTED)
    freed = threading.Event()
    monkeypatch.setattr(gpu_check, "_exercise", lambda _: freed.wait(60))
    monkeypatch.setattr(gpu_check, "TIMEOUT_S", 0.05)
    with pytest.raises(BadHost, match="did not end"):
        gpu_check.check_gpus(CPU, RENTED)
    freed.set()


def test_torch_accepts_the_trainers_environment_variables(monkeypatch):
    monkeypatch.setattr(resources, "cores", lambda: 14)
    env = torch_defaults(ranks=4)
    assert env["OMP_NUM_THREADS"] == "3"
    pinned = "pinned_max_round_threshold_mb:64,pinned_max_cached_size_mb:64"
    assert env["PYTORCH_ALLOC_CONF"] == f"expandable_segments:True,{pinned}"
    torch._C._accelerator_setAllocatorSettings(env["PYTORCH_ALLOC_CONF"])
    from torch._native.common_utils import check_native_jit_disabled

    monkeypatch.setenv("TORCH_DISABLE_NATIVE_JIT", env["TORCH_DISABLE_NATIVE_JIT"])
    assert check_native_jit_disabled.__wrapped__()


def test_running_out_of_memory_while_converting_weights_is_not_blamed_on_the_files(tmp_path, monkeypatch):
    def overflow(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 1.75 GiB.")

    weights = stored_weights.StoredWeights(base_in(write_checkpoint("mixtral", tmp_path / "model")), torch.float32)
    monkeypatch.setattr(torch, "stack", overflow)
    with pytest.raises(RuntimeError) as caught:
        list(weights.layers())
    assert outcome_of(caught.value).kind == "out_of_memory"


@pytest.mark.parametrize(
    ("asked", "precision", "hardware", "expected"),
    [
        ("auto", "bf16", FAKE_AMPERE, True),
        ("auto", "fp32", FAKE_AMPERE, False),
        ("auto", "fp16", Hardware(CPU.device, capability=(7, 5)), False),
        ("auto", "bf16", Hardware(CPU.device, capability=(9, 4), amd=True), False),
        ("auto", "bf16", CPU, False),
        ("sdpa", "bf16", FAKE_AMPERE, False),
    ],
)
def test_flash_attention_is_the_default_where_the_gpu_has_it(asked, precision, hardware, expected):
    assert uses_flash(recipe_for("lora", attention=asked), ExecutionConfig(precision=precision), hardware) == expected


def test_a_stored_run_keeps_its_kernels():
    spec = json.loads(next((ROOT / "tests/stores/format-1").rglob("run.json")).read_text())
    train = read_stored(spec["recipe"])[0].train
    assert (train.attention, train.fused_kernels) == ("sdpa", False)
    train = read_stored(recipe_for("lora").model_dump(mode="json"))[0].train
    assert (train.attention, train.fused_kernels) == ("auto", True)


def on_ampere(model, method="lora", **execution):
    """Returns a bf16 trainer that runs on the CPU but takes its hardware for an Ampere GPU."""
    return TinyTrainer(
        base_in(model), recipe_for(method, fused_kernels=False), FAKE_AMPERE, precision="bf16", **execution
    )


@pytest.mark.parametrize("shares_heads", [True, False])
def test_attention_is_one_call_a_layer_however_many_examples(tiny_model, flash_calls, monkeypatch, shares_heads):
    monkeypatch.setattr(flash, "_SHARES_HEADS", shares_heads)
    trainer = on_ampere(tiny_model, micro_batch_size=8)
    flash_calls.clear()
    loss = trainer.accumulate(uneven_batch())
    assert len(flash_calls) == LAYERS and not trainer.engine.model.notes
    assert loss == pytest.approx(
        TinyTrainer(base_in(tiny_model), recipe_for("lora")).accumulate(uneven_batch()), rel=0.01
    )


def test_the_kernel_gets_16_bits_from_layers_that_give_more(monkeypatch):
    dtypes, spans = set(), attention.Spans((3, 2), torch.device("cpu"), flash=True)
    monkeypatch.setattr(flash, "varlen_attn", lambda *given, **_: dtypes.update(t.dtype for t in given[:3]) or given[0])
    with torch.autocast("cpu", torch.bfloat16):
        attention.packed_attention(torch.nn.Module(), *torch.ones(3, 1, 2, 5, 8), None, spans=spans)
    assert dtypes == {torch.bfloat16}


def test_kernels_that_fail_on_this_machine_give_way_to_plain_ones_with_a_warning(tiny_model):
    trainer = TinyTrainer(base_in(tiny_model), recipe_for("lora"), FAKE_AMPERE, precision="bf16")
    liger, sdpa = trainer.engine.model.notes
    assert "plain kernels" in liger and "Training with SDPA" in sdpa
    assert trainer.accumulate(uneven_batch()[2:4]) > 0


class SyncCounter(TorchDispatchMode):
    """Counts the operations for whose value or size the host must wait on the device."""

    def __init__(self):
        super().__init__()
        self.seen = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        by_mask = func is torch.ops.aten.index.Tensor and any(i is not None and i.dtype == torch.bool for i in args[1])
        asks = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags)
        if by_mask or (asks and func is not torch.ops.aten.index.Tensor):
            self.seen[str(func)] += 1
        return func(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("family", "method"), [("llama", "lora"), ("llama", "full"), ("qwen3", "lora"), ("gemma3_text", "lora")]
)
def test_no_micro_batch_waits_for_the_device(tmp_path, flash_calls, family, method):
    trainer = on_ampere(write_checkpoint(family, tmp_path / "model"), method, **LEANEST)
    with SyncCounter() as syncs:
        loss = accumulate_gradients(trainer.learner, uneven_batch()[2:6], seed=0, step=1, objective=trainer.objective)
        assert not syncs.seen
        float(loss)
    assert syncs.seen.total() == 1


@pytest.mark.slow
def test_the_gpu_benchmark_runs_at_toy_size(tmp_path):
    command = [sys.executable, ROOT / "benchmarks/gpu.py", "--toy", "--out", tmp_path / "gpu.json"]
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    done = subprocess.run(command, capture_output=True, text=True, env=env)
    assert done.returncode == 0, done.stderr[-3000:]
    result = json.loads((tmp_path / "gpu.json").read_text())
    figures = {figure["name"]: figure["value"] for figure in result["figures"]}
    assert figures["checkup: methods that pass"] == 5
    assert sum(name.endswith("planned peak, GiB") for name in figures) == 19
    assert figures["Llama-3.2-1B tiled: speed over the first"] > 0 < figures["2 GPUs a sequence: speed over one each"]
    assert [value for name, value in figures.items() if name.endswith("the same answers again")] == [1] * 4
    assert figures["qwen3_vl full: gradients' error on images, over that of transformers in bf16"] < 2
    assert figures["orch over the tuned loop, 2 a pass"] > 0 < figures["blocked per save, over the best DCP"]
    assert torch.cuda.is_available() or "test_fp8_follows_the_cpu: needs a GPU" in result["skipped"]
