"""Tests that small learnt changes survive rounding to 16 bits, and that an export stops, pads and loads by default."""

import json
import shutil
import stat
from dataclasses import replace

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, pipeline

from tests.conformance.checkpoints import write_checkpoint
from tests.support import orch
from tests.trainers.train.builders import TinyTrainer, base_in, origin_of, recipe_for, sequence
from trainers.export.folder import write_checked
from trainers.export.merge import Rounding

CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)


@pytest.fixture
def published_in_bf16(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    weights = {name: tensor.bfloat16() for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_a_change_smaller_than_the_spacing_of_16_bit_floats_survives_rounding(dtype):
    torch.manual_seed(0)
    half_dtype = torch.bfloat16 if dtype == torch.float32 else dtype
    before = (0.1 * torch.randn(1000, 1000)).to(half_dtype).to(dtype)
    change, rounding = torch.finfo(half_dtype).eps * 1e-3 * torch.randn(1000, 1000), Rounding()

    def kept_share(merged):
        return float(((merged.to(half_dtype).float() - before) * change).sum() / change.square().sum())

    assert kept_share(before + change) < 0.3
    merged = rounding.apply("weight", before, before + change)
    assert merged.dtype == dtype and kept_share(merged) == pytest.approx(1, abs=0.03) == rounding.share
    assert torch.equal(merged, Rounding().apply("weight", before, before + change))


def test_a_large_change_is_rounded_to_the_nearest():
    before, change = torch.randn(100, 100).bfloat16(), 0.2 * torch.randn(100, 100)
    assert torch.equal(Rounding().apply("weight", before, before + change), (before + change).bfloat16())


@pytest.mark.parametrize(("precision", "lora"), [("bf16", {}), ("fp32", {}), ("bf16", {"use_dora": True})])
def test_a_merge_keeps_the_gain_of_an_adapter_with_tiny_updates_when_it_is_read_in_bf16(
    published_in_bf16, precision, lora, tmp_path
):
    base, recipe, batch = (
        base_in(published_in_bf16),
        recipe_for("lora", lora),
        [sequence((5, 40), seed=n) for n in range(4)],
    )
    trainer = TinyTrainer(base, recipe)
    for step in range(1, 4):
        trainer.step(batch, step, rate=2e-5)
    origin = replace(origin_of(base, recipe, published_in_bf16, precision), sample=batch)
    write_checked(tmp_path / "adapter", origin, trainer.engine.whole_weights())
    check_summary = write_checked(tmp_path / "merged", origin, trainer.engine.whole_weights(), merge=True)
    tokens = torch.stack([torch.from_numpy(packed.tokens) for packed in batch])

    def read(folder):
        return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).double()

    def loss(model):
        logits = model(input_ids=tokens).logits[:, 4:-1]
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 5:].flatten()).item()

    start, adapted = (
        loss(read(published_in_bf16)),
        PeftModel.from_pretrained(read(published_in_bf16), tmp_path / "adapter"),
    )
    gain = start - loss(adapted)
    # PEFT's own merge keeps less than 70% of the gain.
    assert (start - loss(adapted.merge_and_unload().bfloat16().double())) / gain < 0.7
    assert 0.9 < (start - loss(read(tmp_path / "merged"))) / gain < 1.1 and "In 16 bits it keeps" in check_summary


@pytest.mark.parametrize("precision", ["bf16", "fp32"])
def test_an_adapter_that_has_learnt_next_to_nothing_still_merges(published_in_bf16, precision, tmp_path):
    base, recipe, batch = base_in(published_in_bf16), recipe_for("lora"), [sequence((5, 40))]
    trainer = TinyTrainer(base, recipe)
    trainer.step(batch, rate=1e-9)
    origin = replace(origin_of(base, recipe, published_in_bf16, precision), sample=batch)
    assert "Checked" in write_checked(tmp_path / "merged", origin, trainer.engine.whole_weights(), merge=True)


def test_a_whole_model_pads_on_the_left_and_has_what_older_readers_look_for(tiny_model, tmp_path):
    base, recipe = base_in(tiny_model), recipe_for("full")
    origin = origin_of(base, recipe, tiny_model)
    origin = replace(origin, tokenizer_files=origin.tokenizer_files | {"chat_template.jinja": CHATML.encode()})
    write_checked(tmp_path, origin, TinyTrainer(base, recipe).engine.whole_weights())

    generate = pipeline("text-generation", model=str(tmp_path), do_sample=False, max_new_tokens=5)
    assert generate(["a", "a longer one"], batch_size=2) == [generate("a"), generate("a longer one")]
    assert json.loads((tmp_path / "tokenizer_config.json").read_text())["chat_template"] == CHATML
    assert json.loads((tmp_path / "config.json").read_text())["rope_theta"] == 10_000
    assert '{{ "<|im_end|>\\n<|im_start|>assistant\\n" }}' in (tmp_path / "Modelfile").read_text()
    assert len({stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()}) == 1


@pytest.mark.parametrize(
    ("kind", "rope", "older"),
    [
        ("llama", {"rope_type": "linear", "factor": 4.0, "rope_theta": 5e5}, {"rope_theta", "rope_scaling"}),
        ("gemma3_text", None, {"rope_theta", "rope_local_base_freq"}),
    ],
)
def test_the_older_spelling_of_rotary_settings_changes_nothing_for_transformers(kind, rope, older, tmp_path):
    folder = write_checkpoint(kind, tmp_path / "model", **({"rope_parameters": rope} if rope else {}))
    base, recipe = base_in(folder), recipe_for("full")
    write_checked(tmp_path / "out", origin_of(base, recipe, folder), TinyTrainer(base, recipe).engine.whole_weights())
    assert older <= json.loads((tmp_path / "out/config.json").read_text()).keys()
    assert AutoConfig.from_pretrained(tmp_path / "out").rope_parameters == base.config().rope_parameters


def test_transformers_does_not_replace_an_exported_tokenizer_with_its_built_in_one(tmp_path):
    folder, text = write_checkpoint("qwen2", tmp_path / "model"), "cafe\u0301"  # Qwen's rules would compose the accent.
    base, recipe = base_in(folder), recipe_for("full")
    write_checked(tmp_path / "out", origin_of(base, recipe, folder), TinyTrainer(base, recipe).engine.whole_weights())
    expected_ids = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids
    assert AutoTokenizer.from_pretrained(folder).encode(text) != expected_ids
    assert AutoTokenizer.from_pretrained(tmp_path / "out").encode(text) == expected_ids


@pytest.mark.slow
@pytest.mark.parametrize("has_unused_rows", [True, False])
def test_an_adapter_with_a_new_stop_token_stops_in_its_readmes_pipeline(has_unused_rows, tmp_path, monkeypatch):
    model = write_checkpoint("llama", tmp_path / "model", **({"vocab_size": 272} if has_unused_rows else {}))
    (tmp_path / "chatml.jinja").write_text(CHATML)
    (tmp_path / "rows.json").write_text(json.dumps([{"prompt": f"Say {n}", "completion": "ok"} for n in range(16)]))
    data = {"path": "rows.json", "chat_template": "chatml.jinja", "add_tokens": ["<|im_start|>", "<|im_end|>"]}
    recipe = {"model": str(model), "data": data, "train": {"learning_rate": 0.01, "epochs": 8}}
    (tmp_path / "stop.yaml").write_text(json.dumps(recipe))
    orch("launch", "stop.yaml", "--provider", "local", cwd=tmp_path)
    orch("export", "stop", "adapter", cwd=tmp_path)

    monkeypatch.chdir(tmp_path)
    example, names = (tmp_path / "adapter/README.md").read_text().partition("```python")[2].partition("print(")[0], {}
    assert ('model="adapter"' in example) == has_unused_rows
    exec(example, names)
    (answer,) = names["generate"]([{"role": "user", "content": "Say 3"}], max_new_tokens=30, do_sample=False)
    assert answer["generated_text"][-1]["content"] == "ok"
