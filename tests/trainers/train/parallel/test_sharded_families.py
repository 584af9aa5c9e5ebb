"""Tests that the special features of recent model families also work on several ranks with sharded weights."""

import pytest
import torch

from tests.conformance.checkpoints import mxfp4, write_checkpoint
from tests.trainers.train.builders import torchrun
from tests.trainers.train.parallel import sharded_families
from tests.trainers.train.parallel.sharded_families import (
    CASES,
    LOADS,
    SELF_INITIALISING,
    first_step,
    weight_deviations,
)

pytestmark = pytest.mark.slow
CHANGES = {"gpt2": dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Returns a folder with a model of each family, and with the results of training them on two ranks."""
    folder = tmp_path_factory.mktemp("families")
    for name in {case[0] for case in CASES.values()} | {*SELF_INITIALISING}:
        mxfp4(folder / name) if name == "mxfp4" else write_checkpoint(name, folder / name, **CHANGES.get(name, {}))
    torchrun(2, sharded_families, folder)
    return folder


@pytest.mark.parametrize("name", CASES)
def test_two_ranks_give_the_loss_and_the_gradients_norm_of_one(folder, name):
    assert torch.load(folder / "results.pt")[name] == pytest.approx(first_step(folder, name), rel=1e-3)


@pytest.mark.parametrize("model", SELF_INITIALISING)
def test_sharded_weights_are_initialised_by_the_architectures_own_rules(folder, model):
    assert torch.load(folder / "results.pt")[model] == pytest.approx(weight_deviations(folder, model), rel=0.15)


@pytest.mark.parametrize(("model", "method"), LOADS)
def test_a_rank_holds_no_more_than_a_layer_whole(folder, model, method):
    while_loading, kept, used = torch.load(folder / "results.pt")[model, method]
    assert 0 < while_loading < 0.6
    assert kept <= used / 4 and bool(used) == (method == "qlora")
