"""Tests that ranks with unequal numbers of images, or none, neither hang nor change the result."""

import pytest
import torch

from tests.trainers.train.builders import assert_same_gradients, torchrun
from tests.trainers.train.images import on_ranks
from tests.trainers.train.images.on_ranks import CASES, IN_CI, first_step

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("names", [[*IN_CI], pytest.param([*CASES][len(IN_CI) :], marks=pytest.mark.long)])
def test_two_ranks_give_the_losses_and_gradients_of_one(names, tmp_path, subtests):
    torchrun(2, on_ranks, tmp_path, *names)
    for name, (gradients, held_out_loss) in torch.load(tmp_path / "results.pt").items():
        with subtests.test(name):
            expected_gradients, expected_loss = first_step(tmp_path / "alone", name)
            assert_same_gradients(gradients, expected_gradients)
            assert held_out_loss == pytest.approx(expected_loss, rel=1e-5)
