"""Tests what the planner learns from weights on the hub without downloading them."""

import json

import numpy as np
import pytest
from safetensors.numpy import save

from orchestrator.messages.errors import InputError
from orchestrator.models.sizing import measure_architecture, read_architecture
from orchestrator.models.untrained_tokens import untrained_rows
from orchestrator.models.weights import WeightFiles
from tests.data import fake_hub

CONFIG = {
    "model_type": "arcee",
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "vocab_size": 4000,
}


@pytest.fixture
def hub(monkeypatch, tmp_path):
    random = np.random.default_rng(0)
    table = random.normal(size=(4000, 64)).astype(np.float16)
    table[3990:] = table[3990]
    layers = {f"model.layers.{n}.mlp.up_proj.weight": np.ones((3000, 64), np.float16) for n in (0, 1)}
    shards = {
        "a.safetensors": {"model.embed_tokens.weight": table, "lm_head.weight": table[::-1].copy()},
        "b.safetensors": layers,
    }
    index = {"weight_map": {name: file for file, tensors in shards.items() for name in tensors}}
    files = {"config.json": json.dumps(CONFIG), "model.safetensors.index.json": json.dumps(index)}
    with fake_hub.serving(monkeypatch, tmp_path) as server:
        server.push("org/model", files | {file: save(tensors) for file, tensors in shards.items()})
        yield server


def test_an_architecture_with_no_formula_is_sized_by_its_headers(hub):
    model = measure_architecture(CONFIG, WeightFiles("org/model", None))
    assert (model.family, model.params, model.file_bytes) == (None, 64 * 14_001, 2 * 64 * 14_000)
    assert hub.downloads == ["model.safetensors.index.json"]


def test_without_the_headers_a_model_is_sized_from_its_config(hub):
    hub.status = 503
    assert measure_architecture(CONFIG, WeightFiles("org/model", None)) == read_architecture(CONFIG, "org/model")


def test_untrained_rows_are_found_from_a_few_of_them(hub):
    assert untrained_rows(WeightFiles("org/model", None), 4000, {3: 0.98, 500: 0.98, 3995: 0.98}, {500}) == {3995}
    assert hub.ranged_bytes < 200_000


@pytest.mark.parametrize(
    "content", [b"", b"version https://git-lfs", b"\x02\0\0\0\0\0\0\0[]", save({"a": np.ones(9)})[:20]]
)
def test_a_file_that_is_not_safetensors_is_named(tmp_path, content):
    (tmp_path / "model.safetensors").write_bytes(content)
    with pytest.raises(InputError, match=r"model\.safetensors is cut short"):
        WeightFiles(str(tmp_path), None).tensors()


def test_a_shard_that_the_index_names_must_be_there(tmp_path):
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"a": "model-00002.safetensors"}}')
    with pytest.raises(InputError, match=r"lacks model-00002\.safetensors"):
        WeightFiles(str(tmp_path), None).index()
