"""Every way to lay a step out gives the gradient of the same loss, and resumes with the same bits."""

import math

import pytest
import torch

from tests.conformance.checkpoints import write_checkpoint
from tests.trainers.train import several_ranks
from tests.trainers.train.parts import Rig, base_in, recipe_for, torchrun, uneven_batch
from tests.trainers.train.several_ranks import GRADIENTS, RESUMES, first_step
from trainers.train.parallel.engine import OptimizerCounters
from trainers.train.step import weights_are_healthy


def assert_same_step(seen, expected):
    for key in ("loss", "norm", "eval_loss"):
        assert seen[key] == pytest.approx(expected[key], rel=1e-4)
    assert expected["norm"] > 0.05, "clipping is meant to take part"
    torch.testing.assert_close(seen["moments"], expected["moments"], atol=2e-9, rtol=1e-3)


def in_one_pass(model, method):
    return first_step(Rig(base_in(model), recipe_for(method, max_grad_norm=0.05), micro_batch_size=8))


@pytest.mark.parametrize("method", ["full", "lora"])
@pytest.mark.parametrize("shape", [{"micro_batch_size": 1}, {"micro_batch_size": 3, "activation_checkpointing": True}])
def test_accumulating_gives_the_gradient_of_one_pass(tiny_model, method, shape):
    rig = Rig(base_in(tiny_model), recipe_for(method, max_grad_norm=0.05), **shape)
    assert_same_step(first_step(rig), in_one_pass(tiny_model, method))


@pytest.mark.parametrize("method", ["full", "lora", "qlora"])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_narrow_precision_follows_fp32_and_keeps_fp32_state(tiny_model, method, precision):
    wide, narrow = (Rig(base_in(tiny_model), recipe_for(method), precision=p) for p in ("fp32", precision))
    for step in (1, 2):
        batch = uneven_batch(step)[2:]
        assert narrow.step(batch, step, 1e-3) == pytest.approx(wide.step(batch, step, 1e-3), rel=0.03)
    assert {piece.tensor.dtype for piece in narrow.engine.pieces()} == {torch.float32}


def test_fp16_skips_an_overflowing_step_and_its_scale_survives_a_restore(tiny_model):
    rig, resumed = (Rig(base_in(tiny_model), recipe_for("full"), precision="fp16") for _ in range(2))
    rig.engine.after_restore(OptimizerCounters(0, 2.0**40, 5))
    before, _ = rig.state()

    assert not math.isfinite(rig.step(uneven_batch()[2:])[1])

    torch.testing.assert_close(rig.state()[0], before, atol=0, rtol=0)
    resumed.restore(rig.state())
    assert resumed.engine.counters() == OptimizerCounters(0, 2.0**39, 0)


@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize(("rate", "sound"), [(1.0, True), (1e6, False), (1e30, False), (math.nan, False)])
def test_an_update_that_wrecks_the_weights_is_noticed(tiny_model, method, rate, sound):
    rig = Rig(base_in(tiny_model), recipe_for(method))
    assert all(map(math.isfinite, rig.step(uneven_batch(), rate=rate)))
    assert weights_are_healthy(rig.engine, rig.batcher, rig.hardware, uneven_batch()) == sound


def test_dropout_differs_between_steps_and_repeats_for_the_same_step(tiny_model):
    rig = Rig(base_in(tiny_model), recipe_for("lora", {"dropout": 0.5}))
    rig.step(uneven_batch())
    first, other, again = (rig.accumulate(uneven_batch(), step) for step in (2, 3, 2))
    assert first == again != other


@pytest.fixture(scope="module")
def on_three_ranks(tiny_model, tmp_path_factory):
    """Three, since that divides neither the batch nor the parameters, and sums of three depend on their order."""
    out = tmp_path_factory.mktemp("ranks") / "seen.pt"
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
    losses = on_three_ranks["narrow"]
    assert losses["resumed"] == losses["unbroken"]
    assert losses["unbroken"][-1] < 0.9 * losses["unbroken"][0]
    for layout in ("zero3", "ddp"):
        assert losses[layout] == pytest.approx(losses["unbroken"], rel=2e-3)


@pytest.mark.slow
def test_a_collective_is_timed_and_every_group_is_patient(on_three_ranks):
    proofs = on_three_ranks["proofs"]
    assert 0 < proofs["gb_s"] < 1000
    assert (proofs["slow"]["kind"], proofs["slow"]["cause"]) == ("bad_host", "link")
    assert proofs["waits_s"] == 6 * 3600


@pytest.mark.slow
def test_compile_says_that_it_does_nothing_under_zero3(on_three_ranks):
    (note,) = on_three_ranks["compiled"]
    assert "train.compile has no effect under ZeRO-3" in note
