"""Tests how the trainer builds a model from its base, adapters and precision, and which models it refuses."""

import json
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM

from orchestrator.messages.errors import InputError, OrchError
from orchestrator.models.sizing import read_architecture
from orchestrator.models.support import check_trainable
from orchestrator.planning.job import workload
from orchestrator.providers.packages import SOURCE_ROOT
from orchestrator.runs.records.training_inputs import ModelSetup
from tests.conformance.checkpoints import write_checkpoint
from tests.trainers.train.builders import TinyTrainer, base_in, recipe_for, sequence, uneven_batch
from trainers.train.batches import unpack
from trainers.train.modeling.base import Base, find_base


def test_a_lora_checkpoint_holds_adapters_and_their_moments_and_not_the_base(tiny_model):
    pieces = TinyTrainer(base_in(tiny_model), recipe_for("lora")).engine.pieces()
    # The factors are layers, projections, A and B, and a weight with its two moments.
    assert len(pieces) == 2 * 7 * 2 * 3
    assert all(".lora_" in piece.name for piece in pieces)


@pytest.mark.parametrize("random", [False, True])
def test_qlora_holds_the_base_in_nf4(tiny_model, random):
    base = base_in(tiny_model)
    lm = TinyTrainer(Base(base.settings) if random else base, recipe_for("qlora")).engine.model.lm
    weight = lm.get_base_model().model.layers[0].mlp.up_proj.base_layer.weight
    assert (weight.quant_state.quant_type, weight.nbytes) == ("nf4", 32 * 64 // 2)


@pytest.mark.slow
def test_lora_does_not_import_bitsandbytes_and_qlora_after_it_still_gets_adapters_for_4_bits(tiny_model):
    script = (
        "import sys\n"
        "from tests.trainers.train.builders import TinyTrainer, base_in, recipe_for, uneven_batch\n"
        "for method in ('lora', 'qlora'):\n"
        "    trainer = TinyTrainer(base_in(sys.argv[1]), recipe_for(method))\n"
        "    trainer.step(uneven_batch(), 1)\n"
        "    layer = trainer.engine.model.lm.get_base_model().model.layers[0].mlp.up_proj\n"
        "    print('bitsandbytes' in sys.modules, type(layer).__name__)\n"
    )
    output = subprocess.check_output([sys.executable, "-c", script, tiny_model], cwd=SOURCE_ROOT, text=True)
    assert output.splitlines() == ["False Linear", "True Linear4bit"]


def test_adapters_on_the_embeddings_and_the_output_learn(tiny_model):
    trainer = TinyTrainer(base_in(tiny_model), recipe_for("lora", {"targets": ["embed_tokens", "lm_head"]}))
    before = {name: weight.clone() for name, weight in trainer.engine.whole_weights()}
    first, second = (trainer.step(uneven_batch(), step)[0] for step in (1, 2))
    assert second < first
    assert [torch.equal(before[name], weight) for name, weight in trainer.engine.whole_weights()] == [False] * 4


def test_all_linear_counts_beside_other_targets_unless_a_run_began_without_it(tmp_path):
    model = write_checkpoint("gemma3", tmp_path)

    def adapted(*targets, **options):
        return dict(
            TinyTrainer(base_in(model, **options), recipe_for("lora", {"targets": targets})).engine.whole_weights()
        ).keys()

    assert adapted("all-linear", "lm_head") == adapted() | adapted("lm_head")
    assert adapted("all-linear", "lm_head", setup=ModelSetup(first_release=True)) == adapted("lm_head")


def test_all_linear_beside_another_target_is_planned_as_large_as_it_is(tiny_model):
    base, recipe = base_in(tiny_model), recipe_for("lora", {"targets": ["all-linear", "q_proj"]})
    trained = sum(weight.numel() for _, weight in TinyTrainer(base, recipe).engine.whole_weights())
    assert workload(recipe, read_architecture(base.settings, "tiny"), None).trained_params == trained


def test_one_misspelt_target_is_not_ignored(tiny_model):
    with pytest.raises(OrchError, match=r"no module vproj\. It has .*v_proj"):
        TinyTrainer(base_in(tiny_model), recipe_for("lora", {"targets": ["q_proj", "vproj"]}))


def test_weights_that_the_files_lack_are_not_replaced_by_random_ones(tiny_model):
    base = base_in(tiny_model)
    with pytest.raises(OrchError, match="lacks 9 of the weights"):
        TinyTrainer(Base(base.settings | {"num_hidden_layers": 3}, base.weights), recipe_for("lora"))


def test_a_truncated_weights_file_is_named(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    (folder / "model.safetensors").write_bytes((tiny_model / "model.safetensors").read_bytes()[:5000])
    with pytest.raises(OrchError, match="could not be loaded"):
        TinyTrainer(base_in(folder), recipe_for("lora"))


@pytest.mark.parametrize("kind", ["t5", "made_up", None])
def test_a_model_that_is_no_causal_language_model_is_refused(kind):
    with pytest.raises(OrchError, match="no causal language model"):
        Base({"model_type": kind}).config()


@pytest.mark.parametrize(
    ("smoke", "config_size", "expected_size"), [(False, 100, 258), (False, 320, 320), (True, 32000, 258)]
)
def test_random_weights_take_the_tokenizers_vocabulary(tiny_model, tmp_path, smoke, config_size, expected_size):
    config = base_in(tiny_model).settings | {"vocab_size": config_size, "eos_token_id": 77, "pad_token_id": 1}
    (tmp_path / "config.json").write_text(json.dumps(config))
    files = {path.name: path.read_bytes() for path in tiny_model.glob("tokenizer*")}

    built_config = find_base(recipe_for("pretrain"), tmp_path, files, smoke=smoke).config()

    assert (built_config.vocab_size, built_config.eos_token_id, built_config.pad_token_id) == (expected_size, 1, None)


def test_fp8_replaces_projections_and_leaves_a_router_that_is_a_linear_layer_too(tmp_path, monkeypatch):
    replaced = set()

    def convert(lm, module_filter_fn):
        linear = ((path, layer) for path, layer in lm.named_modules() if isinstance(layer, torch.nn.Linear))
        replaced.update(path.rpartition(".")[2] for path, layer in linear if module_filter_fn(layer, path))

    monkeypatch.setitem(sys.modules, "torchao.float8", SimpleNamespace(convert_to_float8_training=convert))
    monkeypatch.setattr("trainers.train.modeling.build.require_extra", lambda *_: None)
    TinyTrainer(
        base_in(write_checkpoint("llama4_text", tmp_path, num_local_experts=16)), recipe_for("full"), precision="fp8"
    )
    assert replaced == {f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")}


def test_fp8_on_a_base_that_was_saved_in_4_bits_is_refused_before_renting():
    config = {"model_type": "llama", "quantization_config": {"load_in_4bit": True}}
    with pytest.raises(InputError, match="cannot compute in fp8"):
        check_trainable(recipe_for("lora", precision="fp8"), config)


@pytest.mark.parametrize(
    "rope", [{"rope_type": "dynamic"}, {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [8.0] * 8}]
)
def test_an_example_is_rotated_by_its_own_length_and_not_by_its_neighbours(tmp_path, rope):
    rope = rope | {"rope_theta": 1e4, "factor": 4.0}
    folder = write_checkpoint("llama", tmp_path, head_dim=16, max_position_embeddings=32, rope_parameters=rope)
    packed = sequence((1, 70), (1, 40), (1, 20))
    alone = [torch.from_numpy(example.tokens)[None] for example in unpack(packed)]
    losses = [AutoModelForCausalLM.from_pretrained(folder)(tokens, labels=tokens).loss.item() for tokens in alone]

    loss = TinyTrainer(base_in(folder), recipe_for("lora")).accumulate([packed])

    assert loss == pytest.approx((70 * losses[0] + 40 * losses[1] + 20 * losses[2]) / 130, rel=1e-6)
