"""`adamw8bit` against bitsandbytes' own optimizer, and through checkpoints."""

from functools import partial

import pytest
import torch
from bitsandbytes import functional
from bitsandbytes.optim import AdamW8bit

from orchestrator.models.sizing import read_architecture
from orchestrator.planning.job import workload
from tests.conformance.checkpoints import write_checkpoint
from tests.trainers.train.parts import Rig, base_in, recipe_for, uneven_batch
from trainers.train.optimizer import adamw8bit
from trainers.train.optimizer.adamw8bit import AdamWState8bit
from trainers.train.optimizer.state import Shard

SIZE = 10_000


def moments_over(weights, *bounds, tables=frozenset()):
    """As ranks would hold them that split the parameter at `bounds`."""
    moments = AdamWState8bit([{"params": [weights], "weight_decay": 0.1}], (0.9, 0.999))
    moments.optimizer.param_groups[0]["lr"] = 0.01
    ranges = zip((0, *bounds), (*bounds, SIZE), strict=True)
    moments.allocate([weights], [Shard("w", (SIZE,), weights, a, b - a, a, "sharded") for a, b in ranges], tables)
    return moments


def step(optimizer, weights, number):
    """Its size differs a thousandfold along the parameter, so a block under the wrong scale would show."""
    noise = torch.randn(SIZE, generator=torch.Generator().manual_seed(number))
    weights.grad = noise * torch.logspace(-3, 0, SIZE).roll(2500)
    optimizer.step()


def take_over(second, first, updates):
    second.expect({piece.name: piece.info for piece in first.pieces()})
    for piece in second.pieces():
        whole = torch.cat([each.tensor for each in first.pieces() if each.name == piece.name])
        piece.tensor.copy_(whole[piece.offset : piece.stop])
    second.after_restore(updates)


def test_it_is_bitsandbytes_optimizer_to_the_bit():
    ours, theirs = (torch.nn.Parameter(torch.ones(SIZE)) for _ in range(2))
    optimizers = moments_over(ours).optimizer, AdamW8bit([theirs], lr=0.01, weight_decay=0.1)
    for number in range(4):
        step(optimizers[0], ours, number)
        step(optimizers[1], theirs, number)
    assert ours.equal(theirs) and not ours.equal(torch.ones(SIZE))


@pytest.mark.parametrize(("before", "after"), [((3333,), (3333,)), ((3333, 6667), (5000,)), ((), (77,)), ((77,), ())])
def test_other_shares_take_the_moments_over(before, after):
    unbroken = torch.nn.Parameter(torch.ones(SIZE))
    first = moments_over(unbroken, *before)
    for number in range(5):
        step(first.optimizer, unbroken, number)
    resumed, start = torch.nn.Parameter(unbroken.detach().clone()), unbroken.detach().clone()
    second = moments_over(resumed, *after)
    take_over(second, first, 5)

    step(first.optimizer, unbroken, 5)
    step(second.optimizer, resumed, 5)
    assert (resumed - unbroken).norm() <= (0 if before == after else 0.1) * (unbroken - start).norm()


@pytest.mark.parametrize("tables", [set(), {"w"}])
def test_a_parameter_too_large_for_one_kernel_call_gets_the_same_bits_from_several(monkeypatch, tables):
    def trained():
        weights = torch.nn.Parameter(torch.ones(SIZE))
        moments = moments_over(weights, tables=tables)
        for number in range(3):
            step(moments.optimizer, weights, number)
        resharded = moments_over(weights, 77, tables=tables)
        take_over(resharded, moments, 3)
        return [weights, *(piece.tensor for piece in (*moments.pieces(), *resharded.pieces()))]

    def limited(kernel, *args, **options):
        assert all(each.numel() <= 4096 for each in (*args, *options.values()) if isinstance(each, torch.Tensor))
        return kernel(*args, **options)

    expected = trained()
    monkeypatch.setattr(adamw8bit, "_MAX_ELEMENTS_PER_CALL", 4096)
    for name in ("optimizer_update_8bit_blockwise", "optimizer_update_32bit", "quantize_blockwise"):
        monkeypatch.setattr(functional, name, partial(limited, getattr(functional, name)))
    assert all(map(torch.equal, trained(), expected))


@pytest.mark.parametrize("tied", [True, False])
def test_it_follows_adamw_and_is_as_large_as_planned(tmp_path, tied):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 32, "tie_word_embeddings": tied}
    base = base_in(write_checkpoint("llama", tmp_path / "model", **sizes))
    recipe = recipe_for("full", optimizer="adamw8bit")
    narrow, wide = Rig(base, recipe), Rig(base, recipe_for("full"))
    for number in range(1, 5):
        batch = uneven_batch()[2:6]
        assert narrow.step(batch, number, 1e-3)[0] == pytest.approx(wide.step(batch, number, 1e-3)[0], rel=0.01)
    pieces = {piece.name: piece.tensor for piece in narrow.engine.pieces()}
    assert pieces["exp_avg/model.embed_tokens.weight"].dtype == (torch.uint8 if tied else torch.float32)
    planned = workload(recipe, read_architecture(base.settings, "tiny"), None).checkpoint_bytes
    assert sum(tensor.nbytes for tensor in pieces.values()) == pytest.approx(planned, rel=0.01)
