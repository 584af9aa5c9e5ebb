"""Tests that `orch init` writes recipes that load, beside a schema that accepts them, and overwrites no file."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import jsonschema
import pytest
import yaml

from orchestrator.messages.errors import InputError
from orchestrator.recipe.load import load_recipe
from orchestrator.scaffold.json_schema import recipe_schema
from orchestrator.scaffold.shipped import copy_shipped, shipped_recipes
from orchestrator.scaffold.starter import write_starter
from tests.support import orch

ROOT = Path(__file__).parents[2]
SHIPPED = sorted(path.stem for path in (ROOT / "recipes").glob("*.yaml"))


@pytest.fixture(autouse=True)
def _work_in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_matches_its_schema(path):
    """Validates a recipe against the schema that its first line names, as an editor would."""
    text = path.read_text(encoding="utf-8")
    schema = path.with_name(text.splitlines()[0].removeprefix("# yaml-language-server: $schema="))
    jsonschema.validate(yaml.safe_load(text), json.loads(schema.read_text()))


@pytest.mark.parametrize("name", SHIPPED)
def test_a_shipped_recipe_is_copied_with_its_files(name):
    path, *_ = copy_shipped(name, Path("new/mine.yaml"))
    recipe, original = load_recipe(path), load_recipe(ROOT / "recipes" / f"{name}.yaml")
    assert (recipe.model, recipe.train, recipe.command) == (original.model, original.train, original.command)
    assert not recipe.data or os.path.exists(recipe.data.path) == os.path.exists(original.data.path)
    assert f"recipes/{name}.yaml" not in path.read_text()
    assert shipped_recipes()[name]
    assert_matches_its_schema(path)


@pytest.mark.parametrize(("method", "data"), [("lora", "a.csv"), ("Full", "[my] data: #1 $x.csv"), ("pretrain", "no")])
def test_a_starter_recipe_finds_its_model_and_data(tiny_model, method, data):
    Path(data).write_text("question,answer\nQ,A\n" if "." in data else "Some text")
    starter = write_starter(Path("sub/My recipe.yaml"), str(tiny_model), data, method)
    recipe = load_recipe(starter.files[0])
    assert (recipe.name, recipe.method) == ("My-recipe", method.lower())
    assert (recipe.model, recipe.data.path) == (str(tiny_model), os.path.abspath(data))
    assert (starter.read_as, starter.warnings) == ("question -> answer" if "." in data else "plain text", [])
    assert_matches_its_schema(starter.files[0])


def test_a_starter_leaves_derived_settings_unset_and_passes_on_what_is_wrong_with_the_data(tiny_model):
    shutil.copytree(tiny_model, "model")
    Path("a.csv").write_text("x,y\n1,2\n")
    starter = write_starter(Path("recipe.yaml"), "model", "a.csv", "lora")
    recipe = load_recipe("recipe.yaml")
    assert (recipe.data.model_fields_set, recipe.train.model_fields_set) == ({"path"}, set())
    assert recipe.lora.model_fields_set == {"rank"}
    assert "data.prompt" in starter.warnings[0]


@pytest.mark.parametrize(("data", "method", "message"), [("b.csv", "lora", "no file"), ("a.csv", "lroa", "mean lora")])
def test_a_mistake_writes_nothing(tiny_model, data, method, message):
    Path("a.csv").write_text("text\nHello\n")
    with pytest.raises(InputError, match=message):
        write_starter(Path("recipe.yaml"), str(tiny_model), data, method)
    assert os.listdir() == ["a.csv"]


@pytest.mark.parametrize("name", ["quickstart.yaml", "quickstart.jsonl"])
def test_no_file_is_written_over(name):
    Path(name).write_text("mine")
    with pytest.raises(InputError, match="exists"):
        copy_shipped("quickstart", None)
    assert {path.name: path.read_text() for path in Path().iterdir()} == {name: "mine"}


def test_a_second_recipe_shares_the_files_of_the_first():
    assert len(copy_shipped("quickstart", None)) == 3
    assert copy_shipped("recipes/Quickstart.yaml", Path("again.yaml")) == [Path("again.yaml")]


@pytest.mark.slow
def test_init_copies_a_recipe_prints_the_schema_and_lists_the_shipped_recipes():
    assert "Wrote quickstart.yaml" in orch("init", "--from", "quickstart").stdout
    assert json.loads(orch("init", "--schema").stdout) == json.loads(Path("orch.schema.json").read_text())
    assert "llama7b_lora" in orch("init", code=2).stderr


@pytest.mark.slow
def test_a_wheel_carries_the_recipes_and_the_report_assets(tmp_path):
    for name in ("orchestrator", "trainers", "recipes"):
        shutil.copytree(
            ROOT / name, tmp_path / "source" / name, ignore=shutil.ignore_patterns("__pycache__", "orch-runs")
        )
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path / "source")
    # Without --wheel, `build` makes an sdist first and then builds the wheel from that.
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", "dist", "source"]
    subprocess.run(build, check=True, capture_output=True)
    zipfile.ZipFile(next(Path("dist").glob("*.whl"))).extractall("site")
    assert not Path("site/recipes").exists()
    assert sorted(os.listdir("site/orchestrator/report/assets")) == sorted(
        os.listdir(ROOT / "orchestrator/report/assets")
    )
    script = (
        "from orchestrator.scaffold import shipped;"
        "print(shipped.__file__, *shipped.shipped_recipes(), *shipped.copy_shipped('quickstart', None))"
    )
    where, *rest = subprocess.check_output([sys.executable, "-c", script], cwd="site", text=True).split()
    assert Path(where).is_relative_to(tmp_path / "site")
    assert rest == [*SHIPPED, "quickstart.yaml", "orch.schema.json", "quickstart.jsonl"]


START = "model: owner/model\ndata: {path: a.jsonl}\n"


@pytest.mark.parametrize(
    ("text", "valid"),
    [
        (START, True),
        ("command: python train.py", True),
        (START + "name: 2024\nrevision: 1234567\nmethod: QLoRA", True),
        (START + "train: {learning_rate: 2e-4, steps: 1e4, zero_stage: 3, offload: 'yes', precision: BF16}", True),
        (START + "train:\nlora: {rank: , targets: 'q_proj, v_proj'}", True),
        (START + "checkpoint: {every_steps: auto}\nlimits: {budget_usd: $20, deadline: 36h}", True),
        (START + "compute: {gpus: L40S, regions: [NO], market: on_demand}\nenv: {DEBUG: 1}\ntrackers: wandb", True),
        (
            START + "sweep: {parameters: {train.learning_rate: {min: 1e-5, max: 1e-3, log: true}, lora.rank: [4, 8]}}",
            True,
        ),
        ("model: owner/model", False),
        (START + "train: {learning_rat: 1}", False),
        (START + "train: {learning_rate: fast}", False),
        (START + "train: {steps: 0}", False),
        (START + "train: {steps: 1.5}", False),
        (START + "train: {zero_stage: 1}", False),
        (START + "method: lorax", False),
        (START + "trackers: [mlflow]", False),
        (START + "limits: {budget_usd: -1}", False),
    ],
)
def test_the_schema_and_the_loader_agree(text, valid):
    Path("recipe.yaml").write_text(text)
    try:
        loads = bool(load_recipe("recipe.yaml"))
    except InputError:
        loads = False
    assert (jsonschema.Draft7Validator(recipe_schema()).is_valid(yaml.safe_load(text)), loads) == (valid, valid)


def test_the_schema_explains_every_setting():
    train = recipe_schema()["properties"]["train"]["anyOf"][0]["properties"]
    assert all(setting["description"] for setting in train.values())
    assert train["max_grad_norm"]["default"] == 1
