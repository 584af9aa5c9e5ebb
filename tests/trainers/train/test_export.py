"""Tests `orch export`, and the check that every export has to pass."""

import json
import shutil

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer

from orchestrator.checkpoints.catalog import list_checkpoints
from orchestrator.messages.errors import OrchError
from orchestrator.results.export import export_run
from orchestrator.runs.journal import load_spec
from orchestrator.storage.folder_sync import checksums_match
from orchestrator.storage.open import open_store
from tests.support import orch
from tests.trainers.train.builders import TinyTrainer, base_in, origin_of, recipe_for
from tests.trainers.train.conftest import METHODS, STEPS
from trainers.export import folder as export_folder
from trainers.export.folder import write_checked
from trainers.export.run_folders import export_checkpoint

TOKENS = torch.arange(2, 30)[None]


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=TOKENS).logits


@pytest.fixture
def copy_of_lora(runs, tmp_path):
    """Returns a copy of the store with the finished `lora` run, which the test may damage."""
    runs.unbroken("lora")
    shutil.copytree(runs.store.url, tmp_path / "store")
    return open_store(str(tmp_path / "store"))


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.chmod(0o644)
    path.write_bytes(content)


@pytest.mark.slow
def test_plain_peft_loads_the_adapter_and_the_merged_model_computes_the_same(runs, tmp_path):
    runs.export(runs.unbroken("lora"), tmp_path / "adapter")
    runs.export("lora", tmp_path / "merged", "--merge")

    adapted = logits(AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter"))
    torch.testing.assert_close(logits(AutoModelForCausalLM.from_pretrained(tmp_path / "merged")), adapted)
    assert not torch.allclose(logits(AutoModelForCausalLM.from_pretrained(runs.model)), adapted, atol=0.1)
    assert not (tmp_path / "merged/adapter_config.json").exists()
    assert AutoTokenizer.from_pretrained(tmp_path / "merged").eos_token == "</s>"


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_the_last_checkpoint_converts_to_the_delivered_files_and_an_earlier_one_does_not(runs, method, tmp_path):
    spec = load_spec(runs.store, runs.unbroken(method))
    export_run(runs.store, method, tmp_path / "delivered")
    *_, earlier, last = list_checkpoints(runs.store, method)

    for name, manifest in (("last", last), ("earlier", earlier)):
        export_checkpoint(runs.store, spec, manifest, tmp_path / name, merge=False)

    delivered, *converted = ((tmp_path / name / "SHA256SUMS").read_text() for name in ("delivered", "last", "earlier"))
    assert [sums == delivered for sums in converted] == [True, False]


@pytest.mark.slow
def test_a_finished_run_is_exported_without_torch(runs, tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('not installed')")
    result = runs.export(runs.unbroken("lora"), tmp_path / "a b/é", "--json", env={"PYTHONPATH": str(tmp_path)})
    assert json.loads(result.stdout)["step"] == STEPS
    assert checksums_match(tmp_path / "a b/é")


@pytest.mark.slow
def test_nothing_of_the_users_is_overwritten_and_a_refusal_leaves_nothing(runs, tmp_path):
    (tmp_path / "tokenizer.json").write_text("mine")
    run = runs.unbroken("lora")

    assert "not empty" in runs.export(run, tmp_path, code=2).stderr
    assert "is a file" in runs.export(run, tmp_path / "tokenizer.json", code=2).stderr
    assert "Cannot write" in runs.export(run, tmp_path / "tokenizer.json/below", code=2).stderr
    assert "steps 6, 8, 10" in runs.export(run, tmp_path / "new", "--step", "5", code=2).stderr
    assert "Did you mean lora?" in runs.export("lorra", tmp_path / "new", code=2).stderr

    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"tokenizer.json": "mine"}


@pytest.mark.slow
def test_damage_is_never_exported(runs, copy_of_lora, tmp_path):
    flip_a_bit(next(tmp_path.glob("store/lora/attempts/*/output/adapter_model.safetensors")))
    earlier = list_checkpoints(copy_of_lora, "lora")[-2]
    for file in earlier.files:
        flip_a_bit(tmp_path / "store" / earlier.key(file.name))

    recovered = orch("export", "lora", tmp_path / "recovered", "--store", copy_of_lora.url)
    refused = orch("export", "lora", tmp_path / "none", "--step", earlier.step, "--store", copy_of_lora.url, code=1)

    assert "Using its last checkpoint" in recovered.stderr
    good = runs.files("lora", tmp_path / "good")
    (tmp_path / "recovered/README.md").unlink()
    assert {path.name: path.read_bytes() for path in (tmp_path / "recovered").iterdir()} == good
    assert "step 8 is damaged" in refused.stderr
    assert not (tmp_path / "none").exists()


@pytest.mark.slow
def test_an_adapter_is_not_merged_into_a_base_that_has_changed(runs, tmp_path):
    spec = load_spec(runs.store, runs.unbroken("lora"))
    moved = shutil.copytree(runs.model, tmp_path / "base")
    flip_a_bit(moved / "model.safetensors")
    spec = spec.replace(recipe=spec.recipe.model_copy(update={"model": str(moved)}))
    with pytest.raises(OrchError, match="has changed"):
        export_checkpoint(runs.store, spec, list_checkpoints(runs.store, "lora")[-1], tmp_path / "out", merge=True)


def write_export(folder, model, method, change=lambda weights: weights, precision="fp32"):
    """Exports an untrained model, after passing its weights through `change`."""
    base, recipe = base_in(model), recipe_for(method)
    weights = dict(TinyTrainer(base, recipe).engine.whole_weights())
    write_checked(folder, origin_of(base, recipe, model, precision), change(weights).items())


FAULTS = {
    "empty": lambda weights: {name: torch.zeros(0) for name in weights},
    "incomplete": lambda weights: dict(list(weights.items())[1:]),
    "misnamed": lambda weights: {f"module.{name}.x": tensor for name, tensor in weights.items()},
    "infinite": lambda weights: {name: tensor / 0 for name, tensor in weights.items()},
}


@pytest.mark.filterwarnings("ignore:Found missing adapter keys")
@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize("fault", FAULTS)
def test_the_check_refuses_a_faulty_export(tiny_model, tmp_path, method, fault):
    with pytest.raises(OrchError, match="failed its check"):
        write_export(tmp_path, tiny_model, method, FAULTS[fault])


def test_a_large_model_is_written_in_shards_at_the_precision_it_was_trained_in(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(export_folder, "EXPORT_SHARD_BYTES", 30_000)
    write_export(tmp_path, tiny_model, "full", precision="bf16")

    assert len(list(tmp_path.glob("model-*-of-00003.safetensors"))) == 3
    expected = AutoModelForCausalLM.from_pretrained(tiny_model, dtype=torch.bfloat16)
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(tmp_path).state_dict(), expected.state_dict())
