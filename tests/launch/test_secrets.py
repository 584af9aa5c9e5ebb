"""Tests that secrets which a user writes into a recipe reach the job, and nothing that is stored or shown."""

import hashlib
import json
import os
import subprocess

import pytest
import yaml

from orchestrator.experiments.sweep.prepare import SweepRequest, prepare_sweep
from orchestrator.launch.options import LaunchOptions
from orchestrator.messages.errors import InputError
from orchestrator.providers.secrets import worker_env
from orchestrator.recipe.keys import differences
from orchestrator.recipe.load import load_recipe, override
from orchestrator.recipe.schema import Recipe
from orchestrator.recipe.secrets import job_env
from orchestrator.runs.records import codec
from orchestrator.runs.records.spec import RunSpec
from orchestrator.scaffold.importing.importer import import_recipe
from tests.fake_secrets import GITHUB_TOKEN, HUB_TOKEN
from tests.support import orch
from trainers.worker import commands

ENV = {"MY_API_KEY": "tulip-bed-1", "DATABASE_URL": "postgres://me:tulip-bed-2@db.example/x", "PAD_TOKEN": "<pad>"}
HOOK = "http://127.0.0.1:1/tulip-bed-4"


@pytest.fixture(autouse=True)
def _isolate_environment(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))


def write_recipe(folder, **settings):
    (folder / "work").mkdir(exist_ok=True)
    settings |= {"checkpoint": {"store": str(folder / "store")}}
    (folder / "work/job.yaml").write_text(yaml.safe_dump(settings))
    return folder / "work/job.yaml"


def digest(text):
    return hashlib.sha256(text.encode()).hexdigest()


@pytest.mark.slow
def test_least_privilege_a_recipes_secrets_reach_the_job_and_nothing_else(tmp_path):
    command = 'env; printf %s "$MY_API_KEY $DATABASE_URL $PAD_TOKEN $(cat index)" | sha256sum; test -e "$GATE"'
    setup = "printf %s 'https://me:tulip-bed-3@packages.example' > index; cat index"
    env = ENV | {"GATE": str(tmp_path / "gate")}
    recipe = write_recipe(tmp_path, command=command, setup=setup, env=env, notify={"webhook": HOOK})
    messages = orch("launch", recipe, "--provider", "local", code=1).stderr
    assert "job.yaml" in messages  # A warning names the recipe, which holds secrets and so is not uploaded.

    refusal = " ".join(orch("resume", "job", code=2).stderr.split())
    assert all(f"export {name}=" in refusal for name in ("MY_API_KEY", "DATABASE_URL", "ORCH_SECRET_SETUP"))
    (tmp_path / "gate").touch()
    shell = {"MY_API_KEY": ENV["MY_API_KEY"], "ORCH_SECRET_SETUP": "tulip-bed-3"}
    messages += orch("resume", "job", "--set", f"env.DATABASE_URL={ENV['DATABASE_URL']}", env=shell).stderr
    assert "ORCH_SECRET_WEBHOOK" in messages

    log = orch("logs", "job").stdout
    assert log.count(digest(" ".join([*ENV.values(), "https://me:tulip-bed-3@packages.example"]))) >= 2
    orch("report", "job", "--out", tmp_path / "page.html")
    files = [tmp_path / "page.html", *filter(os.path.isfile, (tmp_path / "store").rglob("*"))]
    assert [file for file in files if b"tulip-bed" in file.read_bytes()] == []
    assert "tulip-bed" not in log + messages + refusal and "PAD_TOKEN=<pad>" in log


def test_least_privilege_a_secret_in_a_command_is_on_no_command_line(tmp_path):
    script = "export DB_PASSWORD=tulip-bed-7\nps -o args= -p $$\nenv | grep -c tulip\nfalse\necho went on"
    command = commands.shell_command(
        load_recipe(write_recipe(tmp_path, command=script)).command, {"PATH": os.defpath}, tmp_path
    )
    process = subprocess.run(command.argv, env=command.env, capture_output=True, text=True)
    shown, variables = process.stdout.splitlines()
    assert "bash" in shown and "tulip" not in shown and (variables, process.returncode) == ("1", 1)


def test_least_privilege_a_jobs_own_aws_key_is_never_swapped_with_the_users(tmp_path):
    os.environ["AWS_SECRET_ACCESS_KEY"] = "the-users-own"
    recipe = load_recipe(write_recipe(tmp_path, command="true", env={"AWS_SECRET_ACCESS_KEY": "the-jobs"}))
    spec = RunSpec(recipe=recipe, created_at=0, orch_version="0")
    assert worker_env(spec) == {"ORCH_SECRET_AWS_SECRET_ACCESS_KEY": "the-jobs"}
    assert os.environ["AWS_SECRET_ACCESS_KEY"] == "the-users-own"
    del os.environ["ORCH_SECRET_AWS_SECRET_ACCESS_KEY"]
    with pytest.raises(InputError, match="export ORCH_SECRET_AWS_SECRET_ACCESS_KEY="):
        worker_env(spec)


def test_least_privilege_each_trial_gets_its_own_secret_and_the_sweep_stores_none(tmp_path):
    sweep = {"parameters": {"env.MY_API_KEY": ["tulip-bed-5", "tulip-bed-6"]}}
    sweep_plan = prepare_sweep(
        SweepRequest(
            write_recipe(tmp_path, command="true", env=ENV, sweep=sweep), options=LaunchOptions(provider="local")
        )
    )
    assert b"tulip-bed" not in b"".join(
        map(codec.encode, [sweep_plan.sweep, *(trial.spec for trial in sweep_plan.trials)])
    )
    assert [job_env(trial.spec.recipe)["MY_API_KEY"] for trial in sweep_plan.trials] == ["tulip-bed-5", "tulip-bed-6"]


def test_a_stored_secret_stays_where_it_is_and_no_change_shows_it(tmp_path):
    settings = {"command": "true", "env": ENV, "notify": {"webhook": HOOK}}
    loaded = load_recipe(write_recipe(tmp_path, **settings))
    # The first release stored a recipe with its secrets in it.
    stored = Recipe.model_validate(loaded.model_dump() | settings)
    assert differences(stored, loaded) == {}
    changed = override(stored, ["env.OTHER_TOKEN=tulip-bed-7"])
    assert changed.env["MY_API_KEY"] == ENV["MY_API_KEY"] and "tulip-bed-7" not in changed.model_dump_json()
    assert "tulip-bed" not in differences(stored, changed)["env"]


@pytest.mark.parametrize(
    "setting",
    ["data.path=s3://me:tulip-bed@bucket/rows", "model=https://me:tulip-bed@hub.example/a", "env.MY_TOKEN=[tulip-bed]"],
)
def test_least_privilege_a_secret_in_the_wrong_place_is_refused_and_not_repeated(tmp_path, setting):
    with pytest.raises(InputError, match=setting.partition("=")[0]) as caught:
        load_recipe(write_recipe(tmp_path, model="a/b", data={"path": "a/c"}), [setting])
    assert "tulip-bed" not in str(caught.value)


def test_least_privilege_an_import_copies_no_secret(tmp_path):
    task = {
        "resources": {"accelerators": "L4"},
        "envs": ENV | {"HUB": HUB_TOKEN, "MY_TOKEN": "tulip-bed-8"},
        "setup": f"pip install git+https://{GITHUB_TOKEN}@git.example/a",
        "run": "python train.py --api-key tulip-bed-9",
    }
    (tmp_path / "task.yaml").write_text(json.dumps(task))
    conversion = import_recipe(tmp_path / "ours.yaml", tmp_path / "task.yaml")
    text = (tmp_path / "ours.yaml").read_text() + " ".join(conversion.replaced)
    assert not any(secret in text for secret in ("tulip-bed", HUB_TOKEN, GITHUB_TOKEN))
    recipe = load_recipe(tmp_path / "ours.yaml")
    assert (recipe.env, set(recipe.secrets)) == ({"PAD_TOKEN": "<pad>"}, task["envs"].keys() - {"PAD_TOKEN"})
    assert "ORCH_SECRET_SETUP_1" in recipe.setup and "Export it as ORCH_SECRET_SETUP_1" in " ".join(conversion.replaced)
