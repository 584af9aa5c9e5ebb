"""Tests bases that were saved quantised, and experts that are quantised for training."""

import shutil

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import BitsAndBytesConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeConfig, Qwen3MoeExperts

from orchestrator.messages.errors import InputError
from orchestrator.planning.job import describe_job
from orchestrator.recipe.schema import Recipe
from orchestrator.runs.records.training_inputs import ModelSetup
from tests.conformance.checkpoints import mxfp4, rewrite, write_checkpoint
from tests.conformance.stages import STEPS, InProcessRun, check_first_layer_only, load_with_transformers
from tests.trainers.train.builders import TinyTrainer, base_in, recipe_for, uneven_batch

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]
BLOCK = 32


def fp8(folder, name="qwen3_moe"):
    """Writes a model whose projections are saved in block-scaled fp8."""
    weights = load_file(write_checkpoint(name, folder) / "model.safetensors")
    for key in [key for key in weights if key.endswith("_proj.weight")]:
        scales = 0.002 * (1 + torch.rand([side // BLOCK for side in weights[key].shape]))
        spread = scales.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)
        weights |= {key: (weights[key] / spread).to(torch.float8_e4m3fn), f"{key}_scale_inv": scales}
    return rewrite(
        folder, weights, {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [BLOCK] * 2}
    )


def nf4(folder):
    """Writes a model that is saved in bitsandbytes' 4-bit format."""
    settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    model = load_with_transformers(write_checkpoint("llama", folder), quantization_config=settings)
    model.save_pretrained(folder)
    return folder


def decoded(folder):
    """Returns the model as transformers dequantises it, in fp32."""
    model = load_with_transformers(folder)
    return (model.dequantize() if getattr(model, "is_loaded_in_4bit", False) else model).float()


@pytest.mark.parametrize("method", ["lora", "qlora", "full"])
@pytest.mark.parametrize("save", [mxfp4, fp8, nf4])
def test_a_quantised_base_trains_and_exports_or_is_refused(save, method, tmp_path):
    model, sets = save(tmp_path / "model"), (f"method={method}", "train.learning_rate=3e-3")
    if (save, method) == (nf4, "full"):
        with pytest.raises(InputError, match="saved in 4-bit bitsandbytes, whose weights cannot learn"):
            InProcessRun(model, tmp_path, *sets)
        return
    run = InProcessRun(model, tmp_path, *sets)
    loss = pytest.approx(run.attempt()[STEPS]["eval_loss"], rel=0.03 if method == "qlora" and save != nf4 else 1e-4)

    whole = run.download_output() if method == "full" else run.export_last_checkpoint(merge=True)

    assert run.held_out_loss(decoded(model)) != loss
    assert run.held_out_loss(load_with_transformers(whole)) == loss
    assert "quantization_config" not in (whole / "config.json").read_text()
    if method != "full":
        assert run.held_out_loss(PeftModel.from_pretrained(decoded(model), run.download_output())) == loss


@pytest.mark.parametrize("smoke", [False, True])
@pytest.mark.parametrize("saved", [{"quant_method": "awq"}, {"quant_method": "bitsandbytes", "load_in_8bit": True}])
def test_other_formats_are_refused_before_anything_starts(saved, smoke, tmp_path):
    model = write_checkpoint("llama", tmp_path / "model")
    rewrite(model, load_file(model / "model.safetensors"), saved)
    with pytest.raises(InputError, match=r"saved in (awq|8-bit bitsandbytes), which orch cannot train"):
        InProcessRun(model, tmp_path, smoke=smoke)


@pytest.mark.parametrize("name", ["gpt_oss", "qwen3_moe", "llama4"])
@pytest.mark.parametrize("adapted", [False, True])
def test_qlora_holds_experts_in_4_bits_unless_the_runs_stored_set_up_says_not_to(name, adapted, tmp_path):
    model, recipe = write_checkpoint(name, tmp_path / "model"), recipe_for("qlora", {"experts": adapted})
    variants = [
        TinyTrainer(
            base_in(model, setup=ModelSetup(quantises_experts=quantises)), recipe, activation_checkpointing=True
        )
        for quantises in (True, False)
    ]
    frozen = (list(trainer.engine.model.named_parameters()) for trainer in variants)
    quantised_bytes, plain_bytes = (
        sum(w.nbytes for n, w in named if ".experts." in n and not w.requires_grad and "bias" not in n)
        for named in frozen
    )
    assert quantised_bytes == plain_bytes / 8
    losses = [[trainer.step(uneven_batch()[2:], step)[0] for step in (1, 2, 3)] for trainer in variants]
    assert losses[0] == pytest.approx(losses[1], rel=0.02)
    assert losses[0][2] < 0.98 * losses[0][0]


@check_first_layer_only
@pytest.mark.parametrize("save", [mxfp4, fp8])
def test_adapters_on_4_bit_experts_export_and_merge(save, tmp_path):
    model = save(tmp_path / "model")
    run = InProcessRun(
        model,
        tmp_path,
        "method=qlora",
        "lora.experts=true",
        "lora.alpha=8",
        "lora.dropout=0",
        "train.learning_rate=3e-3",
    )
    loss = pytest.approx(run.attempt()[STEPS]["eval_loss"], rel=0.03)
    assert run.held_out_loss(PeftModel.from_pretrained(decoded(model), run.download_output())) == loss
    assert run.held_out_loss(load_with_transformers(run.export_last_checkpoint(merge=True))) == loss


def test_an_fp8_matrix_whose_last_block_is_partial_is_decoded(tmp_path):
    weights = load_file(write_checkpoint("llama", tmp_path, intermediate_size=80) / "model.safetensors")
    name = "model.layers.0.mlp.up_proj.weight"
    weights |= {name: torch.ones(80, 64).to(torch.float8_e4m3fn), f"{name}_scale_inv": torch.arange(1.0, 7).view(3, 2)}
    rewrite(tmp_path, weights, {"quant_method": "fp8", "weight_block_size": [BLOCK, BLOCK]})
    weight = TinyTrainer(base_in(tmp_path), recipe_for("full")).engine.model.lm.get_parameter(name)
    assert weight[[31, 32, 63, 64, 79], 40].tolist() == [2, 4, 4, 6, 6]


@pytest.mark.parametrize("name", ["qwen3_moe", "gemma3"])
def test_bitsandbytes_files_in_the_older_layout_train(name, tmp_path):
    """In the older layout each expert has its own matrix, and some layers stay in 16 bits."""
    model = write_checkpoint(name, tmp_path / "model")
    weights, rounded = load_file(model / "model.safetensors"), {}
    for key in [
        key
        for key in weights
        if key.endswith("_proj.weight") and "vision" not in key and "language_model.model.layers.1.mlp" not in key
    ]:
        weights[key], state = quantize_4bit(weights[key], compress_statistics=True, quant_type="nf4")
        rounded[key] = dequantize_4bit(weights[key], state)
        weights |= {f"{key}.{part}": tensor.clone() for part, tensor in state.as_dict(packed=True).items()}
    save_file(load_file(model / "model.safetensors") | rounded, model / "model.safetensors")
    expected = load_with_transformers(shutil.copytree(model, tmp_path / "rounded"))
    rewrite(model, weights, {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"})

    run = InProcessRun(model, tmp_path, "method=qlora", "train.learning_rate=1e-9")

    assert run.attempt()[STEPS]["eval_loss"] == pytest.approx(run.held_out_loss(expected), rel=1e-3)


@pytest.mark.parametrize(("experts", "in_4_bits"), [(255, True), (256, False)])
def test_experts_that_are_too_many_for_bitsandbytes_kernels_stay_in_16_bits(tmp_path, experts, in_4_bits):
    sizes = {"hidden_size": 4096, "moe_intermediate_size": 1024, "num_experts": experts}
    (config := Qwen3MoeConfig(**sizes)).save_pretrained(tmp_path)
    with torch.device("meta"):
        assert (Qwen3MoeExperts(config).gate_up_proj.numel() < 2**31) == in_4_bits
    recipe = Recipe(name="big", model=str(tmp_path), method="qlora", data={"path": "/data"}, train={"steps": 1})
    job = describe_job(recipe, None)
    assert job.work.setup.quantises_experts == in_4_bits
    assert any("experts stay in 16 bits" in note for note in job.notes) != in_4_bits
