"""Tests the code paths that need a GPU, each against the same step in fp32 on the CPU."""

import math
import statistics
from dataclasses import replace
from importlib.util import find_spec

import pytest
import torch

from orchestrator.evaluation.records import latest_evaluation
from orchestrator.runs.records.training_inputs import DEFAULT_SETUP
from tests.conformance.checkpoints import write_checkpoint
from tests.conformance.stages import load_with_transformers
from tests.conformance.test_conformance import MAIN_FAMILIES
from tests.support import orch
from tests.trainers.inference.test_batching import assert_answers_as_alone
from tests.trainers.train.builders import (
    CPU,
    LEANEST,
    TinyTrainer,
    assert_same_gradients,
    base_in,
    recipe_for,
    uneven_batch,
)
from tests.trainers.train.modeling.test_model_setup import router_gradients, with_setup
from tests.trainers.train.test_loop import assert_same_run
from trainers.train.hardware import AMPERE, HOPPER, Hardware
from trainers.train.modeling.base import Base
from trainers.train.step import accumulate_gradients

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.slow,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
]
NO_DROPOUT = {"gpt2": {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}}


def gpu(at_least=(0, 0)):
    """Returns the first GPU, or skips the test if its compute capability is below `at_least`."""
    if torch.cuda.get_device_capability(0) < at_least:
        pytest.skip(f"needs a GPU of compute capability {at_least}")
    return Hardware(torch.device("cuda", 0), capability=torch.cuda.get_device_capability(0))


def assert_follows_the_cpu(base, method, hardware, precision, tolerance, **train):
    if method == "qlora":
        pytest.importorskip("bitsandbytes")
    on_cpu = TinyTrainer(base, recipe_for(method))
    on_gpu = TinyTrainer(
        base, recipe_for(method, **train), hardware, precision=precision, activation_checkpointing=True
    )
    on_gpu.restore(on_cpu.state())
    for step in (1, 2, 3):
        batch = uneven_batch(step)
        assert on_gpu.step(batch, step, 1e-3) == pytest.approx(on_cpu.step(batch, step, 1e-3), rel=tolerance)


@pytest.mark.parametrize("method", ["lora", "qlora", "full"])
@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_each_precision_follows_the_cpu(tiny_model, method, precision):
    assert_follows_the_cpu(base_in(tiny_model), method, gpu(AMPERE if precision == "bf16" else (0, 0)), precision, 0.03)


@pytest.mark.parametrize("window", [None, 6])
def test_flash_attention_follows_the_cpu(tiny_model, window):
    settings = base_in(tiny_model).settings | {"model_type": "mistral", "sliding_window": window}
    assert_follows_the_cpu(Base(settings, str(tiny_model)), "full", gpu(AMPERE), "bf16", 0.03, attention="flash")


def gradients(trainer, batch):
    """Returns a batch's loss, and its gradients as one vector on the CPU."""
    trainer.engine.model.zero_grad()
    loss = trainer.accumulate(batch)
    found = [weight.grad for weight in trainer.engine.model.parameters() if weight.grad is not None]
    return loss, torch.cat([gradient.flatten().float().cpu() for gradient in found])


@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize("family", [*(name for name in MAIN_FAMILIES if name != "doge"), "gemma2", "phi3", "gpt2"])
def test_a_family_has_the_gradients_that_it_has_on_the_cpu(family, method, tmp_path):
    """The error that bf16 itself causes differs by family, so it is measured on the CPU.

    The median batch counts, since in a tiny mixture one token that rounding sends to another expert can dominate.
    """
    recipe = recipe_for(method, {"dropout": 0})
    base = with_setup(write_checkpoint(family, tmp_path, **NO_DROPOUT.get(family, {})), recipe)
    exact, rounded = TinyTrainer(base, recipe), TinyTrainer(base, recipe, precision="bf16")
    exact.step(uneven_batch(1))  # Half of an adapter has no gradient at first.
    on_gpu = TinyTrainer(base, recipe, gpu(AMPERE), precision="bf16", activation_checkpointing=True)
    for trainer in (rounded, on_gpu):
        trainer.restore(exact.state())
    excesses = []
    for batch in map(uneven_batch, range(3)):
        (expected_loss, expected), (loss, actual) = gradients(exact, batch), gradients(on_gpu, batch)
        assert loss == pytest.approx(expected_loss, rel=0.01)
        allowed = 2 * (gradients(rounded, batch)[1] - expected).norm() + 0.02 * expected.norm()
        excesses.append(float((actual - expected).norm() / allowed))
    assert statistics.median(excesses) < 1


@pytest.mark.parametrize(("family", "method"), [("llama", "full"), ("llama", "qlora"), ("gpt_oss", "lora")])
def test_tiles_and_offload_give_the_plain_gradients(family, method, tmp_path):
    if method == "qlora":
        pytest.importorskip("bitsandbytes")
    base = base_in(write_checkpoint(family, tmp_path))
    recipe = recipe_for(method, {"experts": family == "gpt_oss"}, max_grad_norm=0)
    lean, plain = (TinyTrainer(base, recipe, gpu(AMPERE), precision="bf16", **more) for more in (LEANEST, {}))
    assert lean.engine.model.flash, lean.engine.model.notes
    assert_same_gradients(*(side.fill_adapters().loss_and_gradients(uneven_batch()) for side in (lean, plain)), "bf16")


def test_liger_kernels_are_used_by_default(tiny_model):
    pytest.importorskip("liger_kernel")
    trainer = TinyTrainer(base_in(tiny_model), recipe_for("full"), gpu(AMPERE), precision="bf16")
    assert not trainer.engine.model.notes and trainer.engine.model.flash
    assert "forward" in vars(trainer.engine.model.lm.model.norm)


def test_a_micro_batch_never_waits_for_the_gpu(tiny_model):
    trainer = TinyTrainer(
        base_in(tiny_model), recipe_for("lora"), gpu(AMPERE), precision="bf16", activation_checkpointing=True
    )
    trainer.step(uneven_batch())
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = accumulate_gradients(trainer.learner, uneven_batch(), seed=0, step=2, objective=trainer.objective)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss > 0


@pytest.mark.parametrize(
    "sets", [["method=lora"], ["method=full", "train.zero_stage=3", "train.offload=true"]], ids=["lora", "zero3"]
)
def test_a_deterministic_run_has_the_same_bits_after_a_kill(runs, sets, tmp_path):
    """Only two setups run here, since trainers/train/checkup.py restores every method much faster in one process."""
    if len(sets) > 1:
        pytest.importorskip("deepspeed")
    name, sets = f"gpu-{len(sets)}", [*sets, "train.deterministic=true"]
    runs.launch(name, *sets)
    runs.launch(f"{name}-killed", *sets, options=["--preempt-at", "5"])
    assert_same_run(runs, f"{name}-killed", name, tmp_path)


def test_a_dpo_run_learns_and_is_evaluated_and_merged(runs, pairs, tmp_path):
    status = runs.launch("gpu-dpo", *pairs, f"eval.path={runs.folder}/counting.jsonl", "eval.max_new_tokens=8")
    assert status["eval_loss"] < status["eval_loss_before"] == pytest.approx(math.log(2), abs=0.01)
    assert latest_evaluation(runs.store, "gpu-dpo", status["step"]).tuned.loss > 0
    assert "model.safetensors" in runs.files("gpu-dpo", tmp_path / "merged", "--merge")


@pytest.mark.parametrize("family", ["llama", "qwen3_5", "gemma3", "gpt_oss"])
def test_batching_changes_no_answer(family, tmp_path):
    assert_answers_as_alone(load_with_transformers(write_checkpoint(family, tmp_path)).to(gpu().device).eval())


def test_a_generation_with_draws_is_the_same_each_time(runs, tmp_path):
    runs.launch("gpu-answers")
    sampled = ["--temperature", 1, "--top-p", 0.9, "--max-new-tokens", 16, "--store", runs.store.url]
    for name in ("first", "second"):
        orch("generate", "gpu-answers", runs.folder / "counting.jsonl", "--out", tmp_path / f"{name}.jsonl", *sampled)
    answered = (tmp_path / "first.jsonl").read_text()
    assert answered == (tmp_path / "second.jsonl").read_text() and answered.count('"answer": "') == 20


def test_pretraining_balances_the_experts(tmp_path):
    recipe = recipe_for("pretrain")
    base, balancing_gradients = with_setup(write_checkpoint("qwen3_moe", tmp_path), recipe), []
    start = TinyTrainer(base, recipe).state()
    for hardware in (CPU, gpu()):
        balanced, plain = (
            router_gradients(variant, recipe, uneven_batch(), start, hardware=hardware)[1].cpu()
            for variant in (base, replace(base, setup=DEFAULT_SETUP))
        )
        balancing_gradients.append(balanced - plain)
    assert (balancing_gradients[1] - balancing_gradients[0]).norm() < 0.05 * balancing_gradients[0].norm()


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_qlora_is_evaluated_in_16_bits_or_in_4(kind, tmp_path, monkeypatch):
    pytest.importorskip("bitsandbytes")
    from tests.trainers.train.test_evaluated_model import assert_evaluated_as_exported_or_as_trained

    assert_evaluated_as_exported_or_as_trained(write_checkpoint(kind, tmp_path / "model"), tmp_path, monkeypatch, 0.02)


def test_fp8_follows_the_cpu(tiny_model):
    if find_spec("torchao") is None:
        pytest.skip("needs a GPU and the fp8 extra")
    assert_follows_the_cpu(base_in(tiny_model), "full", gpu(HOPPER), "fp8", 0.15)


def test_a_compiled_model_follows_the_cpu(tiny_model):
    assert_follows_the_cpu(base_in(tiny_model), "lora", gpu(AMPERE), "bf16", 0.03, compile=True)
