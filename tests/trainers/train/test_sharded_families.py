"""What is particular to today's families also holds on several ranks, with their weights sharded."""

import pytest
import torch

from tests.conformance.checkpoints import mxfp4, write_checkpoint
from tests.trainers.train import sharded_families
from tests.trainers.train.parts import torchrun
from tests.trainers.train.sharded_families import CASES, DRAWN, first_step, spreads

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("families")
    for name in {case[0] for case in CASES.values()} | {*DRAWN}:
        mxfp4(folder / name) if name == "mxfp4" else write_checkpoint(name, folder / name)
    torchrun(2, sharded_families, folder)
    return folder


@pytest.mark.parametrize("name", CASES)
def test_two_ranks_give_the_loss_and_the_gradients_norm_of_one(folder, name):
    assert torch.load(folder / "seen")[name] == pytest.approx(first_step(folder, name), rel=1e-3)


@pytest.mark.parametrize("model", DRAWN)
def test_sharded_weights_are_drawn_by_the_architectures_own_rules(folder, model):
    assert torch.load(folder / "seen")[model] == pytest.approx(spreads(folder, model), rel=0.15)
