"""Tests `adamw8bit` against bitsandbytes' own optimizer, and through checkpoints."""

from functools import partial

import pytest
import torch
from bitsandbytes import functional
from bitsandbytes.optim import AdamW8bit

from orchestrator.models.sizing import read_architecture
from orchestrator.planning.job import workload
from tests.conformance.checkpoints import write_checkpoint
from tests.trainers.train.builders import TinyTrainer, base_in, recipe_for, uneven_batch
from trainers.train.optimizer import adamw8bit
from trainers.train.optimizer.adamw8bit import AdamWState8bit
from trainers.train.optimizer.state import Shard

SIZE = 10_000


def sharded_moments(weights, *bounds, tables=frozenset()):
    """Returns 8-bit moments of `weights`, sharded as by ranks that split the parameter at `bounds`."""
    moments = AdamWState8bit([{"params": [weights], "weight_decay": 0.1}], (0.9, 0.999))
    moments.optimizer.param_groups[0]["lr"] = 0.01
    ranges = zip((0, *bounds), (*bounds, SIZE), strict=True)
    moments.allocate([weights], [Shard("w", (SIZE,), weights, a, b - a, a, "sharded") for a, b in ranges], tables)
    return moments


def step(optimizer, weights, number):
    """Takes one optimizer step with a seeded gradient.

    The gradient's size differs a thousandfold along the parameter, so that a block with the wrong scale would show.
    """
    noise = torch.randn(SIZE, generator=torch.Generator().manual_seed(number))
    weights.grad = noise * torch.logspace(-3, 0, SIZE).roll(2500)
    optimizer.step()


def copy_moments(target, source, updates):
    """Loads the moments of `source` into `target`, as a restore from a checkpoint does."""
    target.expect({piece.name: piece.info for piece in source.pieces()})
    for piece in target.pieces():
        whole = torch.cat([saved.tensor for saved in source.pieces() if saved.name == piece.name])
        piece.tensor.copy_(whole[piece.offset : piece.stop])
    target.after_restore(updates)


def test_adamw8bit_matches_bitsandbytes_optimizer_bit_for_bit():
    ours, reference = (torch.nn.Parameter(torch.ones(SIZE)) for _ in range(2))
    optimizers = sharded_moments(ours).optimizer, AdamW8bit([reference], lr=0.01, weight_decay=0.1)
    for number in range(4):
        step(optimizers[0], ours, number)
        step(optimizers[1], reference, number)
    assert ours.equal(reference) and not ours.equal(torch.ones(SIZE))


@pytest.mark.parametrize(("before", "after"), [((3333,), (3333,)), ((3333, 6667), (5000,)), ((), (77,)), ((77,), ())])
def test_the_moments_can_be_restored_with_another_sharding(before, after):
    unbroken = torch.nn.Parameter(torch.ones(SIZE))
    first = sharded_moments(unbroken, *before)
    for number in range(5):
        step(first.optimizer, unbroken, number)
    resumed, start = torch.nn.Parameter(unbroken.detach().clone()), unbroken.detach().clone()
    second = sharded_moments(resumed, *after)
    copy_moments(second, first, 5)

    step(first.optimizer, unbroken, 5)
    step(second.optimizer, resumed, 5)
    assert (resumed - unbroken).norm() <= (0 if before == after else 0.1) * (unbroken - start).norm()


@pytest.mark.parametrize("tables", [set(), {"w"}])
def test_a_parameter_too_large_for_one_kernel_call_gets_the_same_bits_from_several(monkeypatch, tables):
    def trained():
        weights = torch.nn.Parameter(torch.ones(SIZE))
        moments = sharded_moments(weights, tables=tables)
        for number in range(3):
            step(moments.optimizer, weights, number)
        resharded = sharded_moments(weights, 77, tables=tables)
        copy_moments(resharded, moments, 3)
        return [weights, *(piece.tensor for piece in (*moments.pieces(), *resharded.pieces()))]

    def limited(kernel, *args, **options):
        assert all(
            argument.numel() <= 4096 for argument in (*args, *options.values()) if isinstance(argument, torch.Tensor)
        )
        return kernel(*args, **options)

    expected = trained()
    monkeypatch.setattr(adamw8bit, "_MAX_ELEMENTS_PER_CALL", 4096)
    for name in ("optimizer_update_8bit_blockwise", "optimizer_update_32bit", "quantize_blockwise"):
        monkeypatch.setattr(functional, name, partial(limited, getattr(functional, name)))
    assert all(map(torch.equal, trained(), expected))


@pytest.mark.parametrize("tied", [True, False])
def test_adamw8bit_follows_adamw_and_its_checkpoint_is_as_large_as_planned(tmp_path, tied):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 32, "tie_word_embeddings": tied}
    base = base_in(write_checkpoint("llama", tmp_path / "model", **sizes))
    recipe = recipe_for("full", optimizer="adamw8bit")
    in_8_bits, in_32_bits = TinyTrainer(base, recipe), TinyTrainer(base, recipe_for("full"))
    for number in range(1, 5):
        batch = uneven_batch()[2:6]
        assert in_8_bits.step(batch, number, 1e-3)[0] == pytest.approx(
            in_32_bits.step(batch, number, 1e-3)[0], rel=0.01
        )
    pieces = {piece.name: piece.tensor for piece in in_8_bits.engine.pieces()}
    assert pieces["exp_avg/model.embed_tokens.weight"].dtype == (torch.uint8 if tied else torch.float32)
    planned = workload(recipe, read_architecture(base.settings, "tiny"), None).checkpoint_bytes
    assert sum(tensor.nbytes for tensor in pieces.values()) == pytest.approx(planned, rel=0.01)
