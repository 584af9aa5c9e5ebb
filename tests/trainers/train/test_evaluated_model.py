"""Tests that an evaluation loads the model that an export gives, or the 4-bit model of training if only that fits."""

import re

import pytest
import torch

from tests.conformance.checkpoints import mxfp4, write_checkpoint
from tests.conformance.stages import STEPS, InProcessRun, check_first_layer_only, load_with_transformers
from tests.trainers.train.modeling.test_quantised import fp8
from trainers.inference import loading

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]


def llama(folder):
    return write_checkpoint("llama", folder)


@check_first_layer_only
def assert_evaluated_as_exported_or_as_trained(model, folder, monkeypatch, tolerance):
    run = InProcessRun(model, folder, "method=qlora", "train.learning_rate=3e-3")
    trained = run.attempt()[STEPS]["eval_loss"]

    files = loading.ModelFiles(run.spec, str(model), run.download_output())
    unquantised, in_4_bits = loading.load(files)
    exported = run.held_out_loss(load_with_transformers(run.export_last_checkpoint(merge=True)))
    assert not in_4_bits and run.held_out_loss(unquantised) == pytest.approx(exported, rel=tolerance)

    monkeypatch.setattr(loading, "_gpu_bytes_for_weights", lambda: 0)
    quantised, in_4_bits = loading.load(files)
    assert in_4_bits and run.held_out_loss(quantised) == pytest.approx(trained, rel=tolerance)
    assert not any(weight.dtype == torch.uint8 for weight in unquantised.parameters())
    frozen = [weight for name, weight in quantised.named_parameters() if re.search(r"_proj(?!.*(lora_|bias))", name)]
    assert {weight.dtype for weight in frozen} == {torch.uint8}


@pytest.mark.parametrize("save", [llama, mxfp4, fp8])
def test_qlora_is_evaluated_as_it_is_exported_unless_only_4_bits_fit(save, tmp_path, monkeypatch):
    assert_evaluated_as_exported_or_as_trained(save(tmp_path / "model"), tmp_path, monkeypatch, 1e-4)
