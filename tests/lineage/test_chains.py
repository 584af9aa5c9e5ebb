"""Tests runs that start from other runs in a bucket, each at the held-out loss with which its parent ended."""

import json
import os

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from orchestrator.lineage.resolve import resolve_recipe
from orchestrator.messages.errors import InputError
from orchestrator.recipe.load import load_recipe
from orchestrator.runs.streams.metrics import read_metrics
from orchestrator.storage.folder_sync import put_folder
from orchestrator.storage.open import open_store
from tests import s3
from tests.support import orch, orch_json
from tests.tiny import write_tiny_recipe

pytestmark = pytest.mark.slow


class RunChain:
    """Launches and inspects runs that share one recipe and one store."""

    def __init__(self, folder, model, url):
        self.folder, self.url, self.store = folder, url, open_store(url)
        self.recipe = write_tiny_recipe(folder, model)
        rows = (json.loads(line) for line in (folder / "sums.jsonl").read_text().splitlines())
        (folder / "sums.jsonl").write_text(
            "".join(json.dumps(row | {"completion": f"<a>{row['completion']}"}) + "\n" for row in rows)
        )
        self.common_sets = ["data.eval_fraction=0.2", "train.steps=8", "train.eval_every_steps=4", "lora="]

    def launch(self, name, *sets, options=(), code=0):
        sets = [part for setting in (*self.common_sets, *sets) for part in ("--set", setting)]
        command = ["launch", self.recipe, "--provider", "local", "--store", self.url, "--name", name]
        return orch_json(*command, *sets, *options, code=code)

    def orch(self, *arguments, **options):
        return orch(*arguments, "--store", self.url, **options)

    def resolve(self, *sets):
        return resolve_recipe(load_recipe(self.recipe, [*self.common_sets, *sets]), self.url)

    def loss(self, run, step):
        """Returns the run's held-out loss at the step, as an approximate value to compare with."""
        metrics = read_metrics(self.store, run)
        return pytest.approx(metrics.eval_loss[metrics.step == step].item(), rel=1e-4)


@pytest.fixture(scope="module")
def chain(s3_server, tiny_model, tmp_path_factory):
    """Yields a chain whose run `first` has trained an adapter, and a token that the base lacks."""
    with pytest.MonkeyPatch.context() as patch:
        chain = RunChain(tmp_path_factory.mktemp("family"), tiny_model, s3.new_store(s3_server, patch))
        chain.launch("first", "lora.rank=4", "lora.alpha=3", "data.add_tokens=<a>")
        yield chain


def logits(folder, auto=AutoModelForCausalLM):
    tokens = AutoTokenizer.from_pretrained(folder)("<a>It is 3.", return_tensors="pt").input_ids
    with torch.no_grad():
        return auto.from_pretrained(folder).eval()(tokens).logits


def test_the_data_command_looks_for_a_parent_in_the_named_store(chain):
    assert "<a>" in chain.orch("data", chain.recipe, "--set", "model=run:first", "--set", "lora=", "--row", 1).stdout


def test_an_adapter_is_trained_further_and_its_export_needs_no_parent(chain, tmp_path):
    status = chain.launch("second", "model=run:first")
    assert status["eval_loss"] < status["eval_loss_before"] == chain.loss("first", 8)

    chain.orch("export", "second", tmp_path / "out")
    config = json.loads((tmp_path / "out/adapter_config.json").read_text())
    assert (config["r"], config["lora_alpha"]) == (4, 3) and os.path.isdir(config["base_model_name_or_path"])
    assert logits(tmp_path / "out", AutoPeftModelForCausalLM).isfinite().all()
    assert "| goes on from | first at step 8 |" in (tmp_path / "out/README.md").read_text()
    chain.orch("report", "second", "--out", tmp_path / "page.html")
    assert "from first at step 8" in (tmp_path / "page.html").read_text()
    assert "needed by second" in chain.orch("delete", "first", "--yes", code=2).stderr
    chain.orch("delete", "second", "--yes")


@pytest.mark.long
def test_a_full_model_starts_from_an_adapters_checkpoint_and_is_the_base_of_the_next_adapter(chain, tmp_path):
    whole = chain.launch("whole", "model=run:first@4", "method=full", "train.learning_rate=0.001")
    assert whole["eval_loss_before"] == chain.loss("first", 4)
    assert chain.launch("top", "model=run:whole")["eval_loss_before"] == chain.loss("whole", 8)

    assert "needed by top" in chain.orch("delete", "whole", "--yes", code=2).stderr
    assert "merged into it" in chain.orch("export", "top", tmp_path / "out").stderr
    assert (tmp_path / "out/model.safetensors").exists() and logits(tmp_path / "out").isfinite().all()
    assert chain.url not in (tmp_path / "out/README.md").read_text()
    chain.orch("delete", "top", "--yes")
    chain.orch("delete", "whole", "--yes")


@pytest.mark.long
def test_every_other_kind_of_child_run_starts_at_its_parents_loss(chain, tmp_path):
    chain.launch("full", "method=full", "train.learning_rate=0.001", "data.add_tokens=<a>")
    assert chain.launch("a", "model=run:full", "method=full")["eval_loss_before"] == chain.loss("full", 8)
    assert chain.launch("b", "model=run:full@4")["eval_loss_before"] == chain.loss("full", 4)
    assert chain.launch("c", "model=run:b", "method=full")["eval_loss_before"] == chain.loss("b", 8)
    sharded = chain.launch("d", "model=run:first", "train.zero_stage=3", options=["--ranks", "2"])
    assert sharded["eval_loss_before"] == chain.loss("first", 8)
    quantised_loss = chain.launch("e", "model=run:first", "method=qlora")["eval_loss_before"]
    assert quantised_loss == pytest.approx(chain.loss("first", 8).expected, rel=0.1)
    assert chain.launch("f", "model=run:first", options=["--smoke"])["state"] == "succeeded"

    assert "b needs the checkpoint of step 4" in chain.orch("resume", "full", "--set", "train.steps=20", code=2).stderr
    chain.orch("gc", "--yes")
    chain.orch("export", "b", tmp_path / "b")
    assert logits(tmp_path / "b").isfinite().all()

    chain.orch("export", "first", tmp_path / "peft")
    put_folder(chain.store, "_elsewhere/peft/", tmp_path / "peft")
    for name, place in (("g", tmp_path / "peft"), ("h", f"{chain.url}/_elsewhere/peft")):
        assert chain.launch(name, f"model={place}")["eval_loss_before"] == chain.loss("first", 8)


def test_a_plan_reads_no_weights_and_the_recipe_resolves_once(chain):
    recipe = chain.resolve("model=run:first")
    assert recipe.start.parent == "run:first@8" and recipe.start.adapter.startswith(chain.url)
    assert resolve_recipe(recipe, chain.url) == recipe


@pytest.mark.parametrize(
    ("sets", "message"),
    [
        (["model=run:first", "lora.rank=8"], "whose lora.rank is 4"),
        (["model=run:first@5"], "no checkpoint of step 5.*4, 8"),
        (["model=run:first@last"], "step's number"),
        (["model=run:frist"], "frist"),
        (["model=run:first", "method=pretrain"], "pretrain"),
    ],
)
def test_an_unusable_parent_is_refused_before_the_launch(chain, sets, message):
    with pytest.raises(InputError, match=message):
        chain.resolve(*sets)


def test_pefts_own_folders_are_read_or_refused(chain, tiny_model, tmp_path):
    def save_adapter(name, **settings):
        config = LoraConfig(r=2, lora_alpha=5, target_modules=".*[qv]_proj", **settings)
        get_peft_model(AutoModelForCausalLM.from_pretrained(tiny_model), config).save_pretrained(tmp_path / name)
        return f"model={tmp_path / name}"

    recipe = chain.resolve(save_adapter("plain", use_dora=True))
    assert (recipe.model, recipe.start.adapter) == (str(tiny_model), str(tmp_path / "plain"))
    assert (recipe.lora.rank, recipe.lora.alpha, recipe.lora.targets, recipe.lora.use_dora) == (
        2,
        5,
        ("q_proj", "v_proj"),
        True,
    )
    with pytest.raises(InputError, match=r"holds the whole of .*lm_head"):
        chain.resolve(save_adapter("head", modules_to_save=["lm_head"]))
    with pytest.raises(InputError, match="changes its base"):
        chain.resolve(save_adapter("pissa", init_lora_weights="pissa"))
    with pytest.raises(InputError, match="sets rank_pattern"):
        chain.resolve(save_adapter("uneven", rank_pattern={"q_proj": 4}))
