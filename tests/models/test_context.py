"""Tests that `extend_context` scales a model's rotary embeddings as transformers reads them, in training and in use."""

import json

import pytest
import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, AutoTokenizer

from orchestrator.messages.errors import InputError
from orchestrator.models.config import PACKED_ARCHITECTURES, read_config
from orchestrator.models.context import SCALABLE_ARCHITECTURES, with_extended_context
from orchestrator.recipe.schema import Recipe
from tests.conformance.checkpoints import full_settings
from tests.conformance.facts import model_class
from tests.support import orch, orch_json
from tests.tiny import write_tiny_model

UNSCALABLE = sorted(kind for kind in PACKED_ARCHITECTURES if kind.startswith(("gpt2", "phi3", "gemma4")))
LLAMA_3_1 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
# These configs have the older keys with which their models were published.
PUBLISHED = {
    "Llama 2": {"model_type": "llama", "max_position_embeddings": 4096, "rope_scaling": None},
    "Llama 3.1": {
        "model_type": "llama",
        "max_position_embeddings": 131072,
        "rope_theta": 5e5,
        "rope_scaling": LLAMA_3_1 | {"rope_type": "llama3"},
    },
    "Gemma 3": {"model_type": "gemma3", "text_config": {"rope_scaling": {"factor": 8.0, "rope_type": "linear"}}},
    "mistral": {"model_type": "mistral", "max_position_embeddings": 32768, "rope_theta": 1e6},
    "Pythia": {"model_type": "gpt_neox", "rotary_pct": 0.25, "rotary_emb_base": 10000},
}


def recipe(context, method="lora"):
    return Recipe(name="run", model="org/base", method=method, extend_context=context)


def slowest_frequencies(settings):
    """Returns the lowest frequency of each rotary table that transformers builds for a config, and the context."""
    config = CONFIG_MAPPING[settings["model_type"]].from_dict(json.loads(json.dumps(settings)))
    text = config.get_text_config()
    with torch.device("meta"):
        decoder = AutoModelForCausalLM.from_config(config) if text is config else model_class(config.model_type)(config)
    (rotary,) = {
        type(module)
        for name, module in decoder.named_modules()
        if name.endswith(("model.rotary_emb", "neox.rotary_emb"))
    }
    tables = {name: table for name, table in rotary(text).named_buffers() if "original" not in name}
    return {name: float(table[-1]) for name, table in tables.items()}, text.max_position_embeddings


@pytest.mark.parametrize("name", sorted({*SCALABLE_ARCHITECTURES, *PUBLISHED} - {*UNSCALABLE}))
def test_the_slowest_frequency_is_stretched_by_the_factor_and_a_sliding_window_is_left_alone(name):
    settings = PUBLISHED.get(name) or full_settings(name)
    before, context = slowest_frequencies(settings)
    extended = with_extended_context(settings, recipe(4 * context))
    after, new_context = slowest_frequencies(extended)
    assert new_context == 4 * context
    assert after == pytest.approx(
        {table: low / (1 if "sliding" in table else 4) for table, low in before.items()}, 0.02
    )
    assert with_extended_context(extended, recipe(4 * context)) == extended


@pytest.mark.parametrize("name", [*UNSCALABLE, "opt"])
def test_a_model_without_rotary_embeddings_to_scale_is_refused_but_may_be_pretrained_longer(name):
    with pytest.raises(InputError, match="extend_context: org/base has"):
        with_extended_context(full_settings(name), recipe(10**6))
    longer = with_extended_context(full_settings(name), recipe(10**6, "pretrain"))
    assert CONFIG_MAPPING[name].from_dict(longer).get_text_config().max_position_embeddings == 10**6


@pytest.mark.slow
@pytest.mark.parametrize(
    "sets", [["method=lora"], pytest.param(["method=full", "train.precision=bf16"], marks=pytest.mark.long)]
)
def test_the_export_computes_what_was_trained_beyond_the_old_context(tmp_path, sets):
    model = write_tiny_model(tmp_path / "model")
    (model / "config.json").write_text(json.dumps(read_config(str(model), None) | {"max_position_embeddings": 32}))
    texts = [" ".join(map(str, range(start, start + 35))) for start in range(10, 19)]
    for name, part in (("train", texts[1:]), ("held_out", texts[:1])):
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in part))
    data = {"path": "train.jsonl", "eval_path": "held_out.jsonl", "seq_len": 128}
    train = {"steps": 20, "batch_size": 2, "learning_rate": 0.01}
    (file := tmp_path / "long.yaml").write_text(json.dumps({"model": str(model), "data": data, "train": train}))
    store = ["--store", tmp_path / "store"]
    launch = ["launch", file, "--provider", "local", *store, *(f"--set={setting}" for setting in sets)]
    assert "--set extend_context=128" in orch(*launch, code=2).stderr
    trained_loss = orch_json(*launch, "--set=extend_context=128")["eval_loss"]

    orch("export", "long", tmp_path / "export", *store)
    tokens = torch.tensor([[*AutoTokenizer.from_pretrained(tmp_path / "export").encode(texts[0]), 1]])
    tokens = torch.nn.functional.pad(tokens, (1, 0)) if tokens[0, 0] else tokens

    def loss(**changes):
        with torch.no_grad():
            return float(
                AutoModelForCausalLM.from_pretrained(tmp_path / "export", **changes)(tokens, labels=tokens).loss
            )

    assert loss() == pytest.approx(trained_loss, rel=5e-3)
    assert loss(rope_parameters={"rope_type": "default", "rope_theta": 1e4}) != pytest.approx(trained_loss, rel=0.02)
    if sets == ["method=lora"]:
        assert "Export it merged" in orch("export", "long", tmp_path / "adapter", "--no-merge", *store, code=2).stderr
    child = orch_json(*launch, "--name=child", "--set=model=run:long", "--set=train.steps=1")
    assert child["eval_loss_before"] == pytest.approx(trained_loss, rel=1e-3)
