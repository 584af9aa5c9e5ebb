"""Tests that images give transformers' own tokens, loss and gradients, in each first-class family."""

import pytest
import torch

from tests.trainers.train.builders import LEANEST
from tests.trainers.train.images.setting import ImageSetting, distance
from tests.vision import FIRST_CLASS


@pytest.fixture(scope="module", params=FIRST_CLASS)
def setting(request, tmp_path_factory):
    return ImageSetting(request.param, tmp_path_factory.mktemp("images"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("precision", "is_frozen", "execution"),
    [("fp32", True, {}), ("fp32", False, LEANEST), ("bf16", True, LEANEST), ("bf16", False, {})],
)
def test_packed_rows_give_the_loss_and_gradients_of_transformers(setting, precision, is_frozen, execution):
    trainer = setting.trainer("full", is_frozen=is_frozen, precision=precision, **execution)
    assert any(len(sequence.images) > 1 for sequence in setting.batch), "No sequence packs several rows with images."
    loss, gradients = trainer.loss_and_gradients(setting.batch)

    exact_loss, exact = setting.own_loss_and_gradients(torch.float32)
    assert loss == pytest.approx(exact_loss, rel=1e-5 if precision == "fp32" else 5e-3)
    in_tower = [name for name in gradients if "vis" in name]
    assert bool(in_tower) != is_frozen
    for names in filter(None, (in_tower, gradients.keys() - in_tower)):
        allowed = 1e-4
        if precision == "bf16":  # A tiny random model magnifies rounding, so transformers' own error sets the bar.
            allowed = 2 * distance(setting.own_loss_and_gradients(torch.bfloat16)[1], exact, names)
        assert distance(gradients, exact, names) < allowed


@pytest.mark.slow
def test_the_loss_depends_on_the_pixels(setting):
    trainer, other = setting.trainer("lora"), setting.trainer("lora", changes_pixels=True)
    assert trainer.accumulate(setting.batch) != pytest.approx(other.accumulate(setting.batch), rel=1e-4)
