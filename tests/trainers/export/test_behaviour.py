"""Tests that an export computes, in plain transformers and peft, what the trainer computed."""

import json
from dataclasses import replace

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, GenerationConfig

from orchestrator.messages.errors import OrchError
from orchestrator.results.export import export_run
from orchestrator.runs.journal import Journal
from orchestrator.runs.lease import Lease
from orchestrator.runs.records.identity import write_spec
from orchestrator.runs.records.state import Attempt, Event
from orchestrator.runs.records.training_inputs import ModelSetup
from tests.conformance.checkpoints import write_checkpoint
from tests.conformance.stages import STEPS, InProcessRun, assert_same_names, load_with_transformers
from tests.trainers.train.builders import TinyTrainer, base_in, origin_of, recipe_for, uneven_batch
from trainers.export import check
from trainers.export import folder as export_folder
from trainers.export.folder import write_checked
from trainers.train.kernels.attention import Spans
from trainers.train.modeling.build import stored_buffers
from trainers.train.modeling.stored_weights import StoredWeights

TOKENS = torch.arange(2, 42)[None]
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    """Returns a Qwen3.5 folder that has processor settings, generation settings, and a layer that only servers use."""
    folder = write_checkpoint("qwen3_5", tmp_path_factory.mktemp("qwen") / "model")
    weights = load_file(folder / "model.safetensors") | {"mtp.fc.weight": torch.ones(64, 128)}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "preprocessor_config.json").write_text('{"patch_size": 16}')
    (folder / "generation_config.json").write_text('{"eos_token_id": [5, 6], "do_sample": true, "temperature": 0.7}')
    return folder


@torch.no_grad()
def logits(model, **options):
    return model.eval()(input_ids=TOKENS, use_cache=False, **options).logits


def train_two_steps(base, recipe):
    """Returns the weights after two steps, and the logits that the trainer then computes."""
    trainer = TinyTrainer(base, recipe)
    for step in (1, 2):
        trainer.step(uneven_batch(step)[2:], step, rate=0.03)
    packed = {"spans": Spans((TOKENS.shape[1],), TOKENS.device)} if trainer.engine.model.packed else {}
    return dict(trainer.engine.whole_weights()) | stored_buffers(trainer.engine.model), logits(
        trainer.engine.model.lm, **packed
    )


def export(folder, base, recipe, weights, model, **options):
    return write_checked(folder, origin_of(base, recipe, model, stop_tokens=(1,)), weights.items(), **options)


def test_a_qwen3_5_adapter_changes_the_logits_of_the_bases_own_class_as_in_training(qwen, tmp_path):
    base, recipe = base_in(qwen), recipe_for("lora")
    weights, expected = train_two_steps(base, recipe)

    check_summary = export(tmp_path, base, recipe, weights, qwen)

    assert not torch.allclose(logits(load_with_transformers(qwen)), expected, atol=0.1)
    torch.testing.assert_close(logits(PeftModel.from_pretrained(load_with_transformers(qwen), tmp_path)), expected)
    assert all(".language_model." in name for name in load_file(tmp_path / "adapter_model.safetensors"))
    assert "Qwen3_5ForConditionalGeneration" in check_summary
    with pytest.raises(ValueError, match="not found"):  # On the text-only class the adapter would do nothing.
        PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(qwen), tmp_path)


@pytest.mark.parametrize("method", ["lora", "full"])
def test_a_whole_model_keeps_the_bases_names_tower_processor_and_generation_settings(qwen, tmp_path, method):
    base, recipe = base_in(qwen), recipe_for(method, weight_decay=0.1)
    weights, expected = train_two_steps(base, recipe)

    export(tmp_path, base, recipe, weights, qwen, merge=True)

    torch.testing.assert_close(logits(load_with_transformers(tmp_path)), expected, atol=1e-4, rtol=1e-4)
    assert_same_names(tmp_path, qwen)
    before, after = load_file(qwen / "model.safetensors"), {}
    for path in tmp_path.glob("*.safetensors"):
        after |= load_file(path)
    assert not any("visual" in name for name in weights)
    assert all(torch.equal(after[name], before[name]) for name in before if "visual" in name or "mtp" in name)
    assert json.loads((tmp_path / "preprocessor_config.json").read_text()) == {"patch_size": 16}
    generation = GenerationConfig.from_pretrained(tmp_path)
    assert (generation.eos_token_id, generation.temperature) == ([5, 6, 1], 0.7)


@pytest.mark.parametrize("name", ["qwen3_5", "llama4", "gemma3"])
def test_an_adapter_of_the_first_release_is_moved_to_the_bases_own_class(name, tmp_path):
    model, recipe = write_checkpoint(name, tmp_path / "model"), recipe_for("lora")
    old = base_in(model, setup=ModelSetup(first_release=True), freezes_towers=False)
    weights, expected = train_two_steps(old, recipe)
    # The first release's names include Gemma's vision tower, and lack `language_model` for the other families.
    assert any("vision" in key for key in weights) if name == "gemma3" else "language_model" not in str([*weights])

    export(tmp_path / "adapter", old, recipe, weights, model)
    export(tmp_path / "merged", old, recipe, weights, model, merge=True)

    torch.testing.assert_close(
        logits(PeftModel.from_pretrained(load_with_transformers(model), tmp_path / "adapter")), expected
    )
    torch.testing.assert_close(
        logits(load_with_transformers(tmp_path / "merged", like=model)), expected, atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("name", ["llama", "gemma3"])
@pytest.mark.parametrize("targets", [["embed_tokens"], ["lm_head", "q_proj"], ["embed_tokens", "lm_head"]])
def test_a_merge_with_tied_adapted_embeddings_equals_its_adapter(name, targets, tmp_path):
    model = write_checkpoint(name, tmp_path / "model", tie_word_embeddings=True)
    base, recipe = base_in(model), recipe_for("lora", {"targets": targets})
    weights, expected = train_two_steps(base, recipe)

    export(tmp_path / "adapter", base, recipe, weights, model)
    export(tmp_path / "merged", base, recipe, weights, model, merge=True)

    assert not torch.allclose(logits(load_with_transformers(model)), expected, atol=0.05)
    for loaded in (
        PeftModel.from_pretrained(load_with_transformers(model), tmp_path / "adapter"),
        load_with_transformers(tmp_path / "merged"),
    ):
        torch.testing.assert_close(logits(loaded), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "lora"),
    [
        ("llama", {"use_dora": True}),
        ("llama", {"use_rslora": True}),
        *((name, {"experts": True}) for name in ("gpt_oss", "qwen3_moe", "qwen3_5_moe", "llama4", "gemma4/experts")),
    ],
)
def test_other_kinds_of_adapter_export_and_merge(name, lora, tmp_path):
    model = write_checkpoint(name, tmp_path / "model")
    base, recipe = base_in(model), recipe_for("lora", lora)
    weights, expected = train_two_steps(base, recipe)

    export(tmp_path / "adapter", base, recipe, weights, model)
    export(tmp_path / "merged", base, recipe, weights, model, merge=True)

    assert not torch.allclose(train_two_steps(base, recipe_for("lora"))[1], expected, atol=0.01)
    by_transformers = load_with_transformers(model)
    by_transformers.load_adapter(str(tmp_path / "adapter"))
    by_peft = PeftModel.from_pretrained(load_with_transformers(model), tmp_path / "adapter")
    for loaded in (by_peft, by_transformers, load_with_transformers(tmp_path / "merged")):
        torch.testing.assert_close(logits(loaded), expected, atol=2e-4, rtol=1e-3)


def test_a_base_saved_without_its_prefix_keeps_those_names(tmp_path):
    model = write_checkpoint("gpt2", tmp_path / "model")
    bare = {
        name.removeprefix("transformer."): tensor for name, tensor in load_file(model / "model.safetensors").items()
    }
    save_file(bare, model / "model.safetensors", {"format": "pt"})
    base, recipe = base_in(model), recipe_for("full")

    export(tmp_path / "out", base, recipe, train_two_steps(base, recipe)[0], model)

    assert_same_names(tmp_path / "out", model)


@pytest.fixture(params=["whole", "part"])
def check_extent(request, monkeypatch):
    """Runs the test twice: with the export's check covering the whole model, and covering only its first layer."""
    if request.param == "part":
        monkeypatch.setattr(check, "CHECKED_BYTES", 1)
    return request.param


@pytest.mark.parametrize("name", ["llama", "gpt2", "qwen3_5_moe", "gemma4"])
@pytest.mark.parametrize("kind", ["adapter", "adapter without its base", "merge", "full"])
def test_a_large_model_is_checked_by_its_first_layers_and_the_export_says_so(name, kind, tmp_path, monkeypatch):
    monkeypatch.setattr(check, "CHECKED_BYTES", 1)
    model = write_checkpoint(name, tmp_path / "model")
    base, recipe = base_in(model), recipe_for("full" if kind == "full" else "lora")
    origin = origin_of(base, recipe, model)
    if "without" in kind:
        origin = replace(origin, base=replace(base, weights=None))

    check_summary = write_checked(
        tmp_path / "out", origin, train_two_steps(base, recipe)[0].items(), merge=kind == "merge"
    )

    assert "the embeddings, 1 of" in check_summary
    assert ("Random weights stood in" in check_summary) == ("without" in kind)


def change_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("method", "merge", "file", "changes"),
    [
        ("lora", False, "adapter_config.json", {"lora_alpha": 4}),
        ("lora", True, "config.json", {"hidden_act": "relu"}),
        ("full", False, "config.json", {"rope_parameters": {"rope_type": "default", "rope_theta": 10.0}}),
    ],
)
def test_the_check_refuses_a_wrong_config_although_the_tensors_are_right(
    tiny_model, tmp_path, monkeypatch, check_extent, method, merge, file, changes
):
    def write_and_corrupt(*args):
        stop_tokens = export_folder.write_generation_config(*args)
        change_json(tmp_path / file, **changes)
        return stop_tokens

    for writer in ("adapter", "model"):
        monkeypatch.setattr(f"trainers.export.formats.{writer}.write_generation_config", write_and_corrupt)
    base, recipe = base_in(tiny_model), recipe_for(method)
    with pytest.raises(OrchError, match="its logits differ from the trained model's"):
        export(tmp_path, base, recipe, train_two_steps(base, recipe)[0], tiny_model, merge=merge)


def test_a_merge_holds_one_layer_of_the_base_at_a_time(tmp_path, monkeypatch):
    model = write_checkpoint("llama", tmp_path / "model", num_hidden_layers=12)
    base, recipe = base_in(model), recipe_for("lora")
    weights, written, convert = train_two_steps(base, recipe)[0], [], StoredWeights._convert

    def counting(stored, names):
        written.append(len(list(tmp_path.glob("out/*.part"))))
        return convert(stored, names)

    monkeypatch.setattr(StoredWeights, "_convert", counting)
    monkeypatch.setattr(export_folder, "EXPORT_SHARD_BYTES", 100_000)
    monkeypatch.setattr(check, "CHECKED_BYTES", 1)
    monkeypatch.setattr(type(base), "load", None)
    export(tmp_path / "out", base, recipe, weights, model, merge=True)

    # The check reads the embeddings and one layer first.
    assert all(shards >= layer - 1 for layer, shards in enumerate(written[2:15]))


@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize("name", ["llama", "mistral3"])
def test_a_base_whose_config_wrongly_says_tied_keeps_its_own_output_layer(name, method, tmp_path):
    model = write_checkpoint(name, tmp_path / "model", tie_word_embeddings=False)
    config = json.loads((model / "config.json").read_text())
    del config["tie_word_embeddings"]  # Mistral 3 is tied by default.
    (model / "config.json").write_text(
        json.dumps(config | {"tie_word_embeddings": True} if name == "llama" else config)
    )
    run = InProcessRun(model, tmp_path, f"method={method}")
    loss = run.attempt()[STEPS]["eval_loss"]
    assert run.held_out_loss(load_with_transformers(run.export_last_checkpoint(merge=True))) == pytest.approx(
        loss, rel=1e-5
    )


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("name", ["deepseek_v3", "gemma4", "gpt_oss", "qwen3_5_moe"])
def test_16_bit_exports_pass_the_check_and_keep_what_their_class_holds_in_fp32(name, precision, check_extent, tmp_path):
    model = write_checkpoint(name, tmp_path / "model")
    for method in ("lora", "full"):
        base, recipe = base_in(model), recipe_for(method)
        origin, trainer = origin_of(base, recipe, model, precision), TinyTrainer(base, recipe, precision=precision)
        trainer.step(uneven_batch()[3:5])
        weights = dict(trainer.engine.whole_weights()) | stored_buffers(trainer.engine.model)
        for merge in {False, method == "lora"}:
            write_checked(tmp_path / f"{method}-{merge}", origin, weights.items(), merge=merge)

    stored = load_file(tmp_path / "full-False/model.safetensors")
    assert stored.get("lm_head.weight", origin).dtype == origin.dtype
    assert all(tensor.dtype == torch.float32 for key, tensor in stored.items() if "e_score_correction_bias" in key)


def test_a_finished_run_of_the_first_release_gets_an_adapter_that_works(qwen, tmp_path):
    run, warnings = InProcessRun(qwen, tmp_path), []
    write_spec(run.store, old := run.spec.replace(setup=ModelSetup(first_release=True)))
    run.spec = old
    loss = run.attempt()[STEPS]["eval_loss"]
    ended = Attempt(
        id=run.keys.attempt, machine="m", candidate=old.candidates[0], ranks=1, started_at=0, ended="succeeded"
    )
    with Lease(run.store, old.name) as lease:
        Journal(lease).record(Event(attempt=ended))

    exported = export_run(run.store, old.name, tmp_path / "out", warn=warnings.append)

    assert "made again" in warnings[0]
    assert "Qwen3_5ForConditionalGeneration" in exported.checked
    assert run.held_out_loss(
        PeftModel.from_pretrained(load_with_transformers(qwen), tmp_path / "out")
    ) == pytest.approx(loss, rel=1e-5)


def test_a_merge_that_leaves_a_small_adapter_out_is_refused(tiny_model, tmp_path, monkeypatch):
    base, recipe = base_in(tiny_model), recipe_for("lora")
    small = {name: tensor / 10 for name, tensor in train_two_steps(base, recipe)[0].items()}
    monkeypatch.setattr("peft.tuners.lora.Linear.merge", lambda *_, **__: None)
    with pytest.raises(OrchError, match="still the base's"):
        write_checked(tmp_path, origin_of(base, recipe, tiny_model, "bf16"), small.items(), merge=True)
