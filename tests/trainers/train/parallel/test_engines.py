"""Tests that every parallel layout gives the gradient of the same loss, and resumes with the same bits."""

import math

import pytest
import torch

from tests.conformance.checkpoints import write_checkpoint
from tests.trainers.train.builders import TinyTrainer, base_in, recipe_for, torchrun, uneven_batch
from tests.trainers.train.parallel import several_ranks
from tests.trainers.train.parallel.several_ranks import GRADIENTS, RESUMES, first_step
from trainers.train.parallel.engine import OptimizerCounters
from trainers.train.step import weights_are_healthy


def assert_same_step(actual, expected):
    for key in ("loss", "norm", "eval_loss"):
        assert actual[key] == pytest.approx(expected[key], rel=1e-4)
    assert expected["norm"] > 0.05, "clipping is meant to take part"
    torch.testing.assert_close(actual["moments"], expected["moments"], atol=2e-9, rtol=1e-3)


def in_one_pass(model, method):
    return first_step(TinyTrainer(base_in(model), recipe_for(method, max_grad_norm=0.05), micro_batch_size=8))


@pytest.mark.parametrize("method", ["full", "lora"])
@pytest.mark.parametrize(
    "execution", [{"micro_batch_size": 1}, {"micro_batch_size": 3, "activation_checkpointing": True}]
)
def test_accumulating_gives_the_gradient_of_one_pass(tiny_model, method, execution):
    trainer = TinyTrainer(base_in(tiny_model), recipe_for(method, max_grad_norm=0.05), **execution)
    assert_same_step(first_step(trainer), in_one_pass(tiny_model, method))


@pytest.mark.parametrize("method", ["full", "lora", "qlora"])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_16_bit_precision_follows_fp32_and_keeps_fp32_state(tiny_model, method, precision):
    in_32_bits, in_16_bits = (
        TinyTrainer(base_in(tiny_model), recipe_for(method), precision=p) for p in ("fp32", precision)
    )
    for step in (1, 2):
        batch = uneven_batch(step)[2:]
        assert in_16_bits.step(batch, step, 1e-3) == pytest.approx(in_32_bits.step(batch, step, 1e-3), rel=0.03)
    assert {piece.tensor.dtype for piece in in_16_bits.engine.pieces()} == {torch.float32}


def test_fp16_skips_an_overflowing_step_and_its_scale_survives_a_restore(tiny_model):
    trainer, resumed = (TinyTrainer(base_in(tiny_model), recipe_for("full"), precision="fp16") for _ in range(2))
    trainer.engine.after_restore(OptimizerCounters(0, 2.0**40, 5))
    before, _ = trainer.state()

    assert not math.isfinite(trainer.step(uneven_batch()[2:])[1])

    torch.testing.assert_close(trainer.state()[0], before, atol=0, rtol=0)
    resumed.restore(trainer.state())
    assert resumed.engine.counters() == OptimizerCounters(0, 2.0**39, 0)


@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize(("rate", "healthy"), [(1.0, True), (1e6, False), (1e30, False), (math.nan, False)])
def test_an_update_that_wrecks_the_weights_is_noticed(tiny_model, method, rate, healthy):
    trainer = TinyTrainer(base_in(tiny_model), recipe_for(method))
    assert all(map(math.isfinite, trainer.step(uneven_batch(), rate=rate)))
    assert weights_are_healthy(trainer.learner, uneven_batch()) == healthy


def test_dropout_differs_between_steps_and_repeats_for_the_same_step(tiny_model):
    trainer = TinyTrainer(base_in(tiny_model), recipe_for("lora", {"dropout": 0.5}))
    trainer.step(uneven_batch())
    first, other, again = (trainer.accumulate(uneven_batch(), step) for step in (2, 3, 2))
    assert first == again != other


@pytest.fixture(scope="module")
def on_three_ranks(tiny_model, tmp_path_factory):
    """Returns the results of training on three ranks.

    Three divides neither the batch nor the parameters, and a sum of three floats depends on their order.
    """
    out = tmp_path_factory.mktemp("ranks") / "results.pt"
    wider = write_checkpoint("llama", out.parent / "wider", hidden_size=96, intermediate_size=100, head_dim=24)
    torchrun(3, several_ranks, tiny_model, wider, out)
    return torch.load(out)


@pytest.mark.slow
def test_three_ranks_give_the_gradient_of_one(on_three_ranks, tiny_model, subtests):
    for name, (method, _) in GRADIENTS.items():
        with subtests.test(name):
            assert_same_step(on_three_ranks[name], in_one_pass(tiny_model, method))


@pytest.mark.slow
def test_three_ranks_resume_with_the_same_bits(on_three_ranks, subtests):
    for name in RESUMES:
        unbroken, resumed, gathered = (on_three_ranks[f"{name} {how}"] for how in ("unbroken", "resumed", "gathered"))
        with subtests.test(name):
            assert resumed["losses"] == unbroken["losses"]
            assert resumed["counters"] == unbroken["counters"] == ((3, 2.0**9, 3) if "fp16" in name else (4, None, 0))
            torch.testing.assert_close(resumed["weights"], unbroken["weights"], atol=0, rtol=0)
            torch.testing.assert_close(gathered, unbroken["weights"], atol=0, rtol=0)


@pytest.mark.slow
def test_8_bit_moments_resume_exactly_and_load_in_any_layout(on_three_ranks):
    losses = on_three_ranks["adamw8bit"]
    assert losses["resumed"] == losses["unbroken"]
    assert losses["unbroken"][-1] < 0.9 * losses["unbroken"][0]
    for layout in ("zero3", "ddp"):
        assert losses[layout] == pytest.approx(losses["unbroken"], rel=2e-3)


@pytest.mark.slow
def test_a_collective_is_timed_and_every_process_group_has_a_long_timeout(on_three_ranks):
    checks = on_three_ranks["gpu_checks"]
    assert 0 < checks["gb_s"] < 1000
    assert (checks["slow"]["kind"], checks["slow"]["cause"]) == ("bad_host", "link")
    assert checks["waits_s"] == 6 * 3600


@pytest.mark.slow
def test_compile_says_that_it_does_nothing_under_zero3(on_three_ranks):
    (note,) = on_three_ranks["compiled"]
    assert "train.compile has no effect under ZeRO-3" in note
