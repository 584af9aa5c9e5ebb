"""Lists what users' programs may rely on, one fact a line. `python -m tests.released.surface FILE` records them."""

import inspect
import json
import os
import shutil
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import typer
from typer.testing import CliRunner

import orch
from orchestrator.cli import doctor
from orchestrator.cli.app import app
from orchestrator.launch.checks import Finding
from orchestrator.recipe.schema import Recipe
from orchestrator.runs.records.cooldown import Cooldown, Descent
from orchestrator.runs.status import Status
from tests.policy import cases
from tests.replay.test_simulate import write as write_traces
from tests.support import orch_json
from tests.tiny import write_tiny_model, write_tiny_recipe
from tests.vision import write_rows, write_vision_model

ROOT = Path(__file__).parents[2]
SCRIPT = """
for step in 1 2 3 4 5 6 7 8 9 10 11 12; do
  echo "{\\"step\\": $step, \\"tokens_per_second\\": 9, \\"eval_loss\\": 1}" >> "$ORCH_METRICS_FILE"
done
"""


def commands():
    for name, command in typer.main.get_command(app).commands.items():
        arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
        yield f"command {name}"
        yield from (
            f"command {name} takes argument {position}: {parameter.name}"
            for position, parameter in enumerate(arguments)
        )
        for option in (parameter for parameter in command.params if parameter not in arguments):
            takes = "no value" if option.is_flag else f"a value, by default {option.default}"
            yield from (f"command {name} {flag} takes {takes}" for flag in option.opts)


def recipe_keys():
    schema = Recipe.model_json_schema()

    def walk(section, prefix):
        for name, setting in section["properties"].items():
            forms = setting.get("anyOf", [setting])
            if inner := next((form["$ref"] for form in forms if "$ref" in form), None):
                yield from walk(schema["$defs"][inner.rpartition("/")[2]], f"{prefix}{name}.")
                continue
            yield f"recipe key {prefix}{name} defaults to {setting.get('default')}"
            for form in (*forms, setting.get("items", {})):
                for choice in form.get("enum", [form["const"]] if "const" in form else []):
                    yield f"recipe key {prefix}{name} takes {choice}"

    return walk(schema, "")


def python_names():
    """Yields the facts of the names that the package `orch` exports."""
    for name in orch.__all__:
        yield from _facts_of(f"orch.{name}", getattr(orch, name))


def _facts_of(path, thing):
    yield f"python {path}"
    if inspect.isclass(thing):
        yield from (f"python {path} is a {base.__name__}" for base in thing.__mro__[1:] if issubclass(base, Exception))
        for name in _members(thing):
            member = inspect.getattr_static(thing, name, None)
            yield from _facts_of(f"{path}.{name}", member if inspect.isfunction(member) else None)
    if inspect.isfunction(thing) or (inspect.isclass(thing) and not issubclass(thing, Exception)):
        yield from _parameters(path, inspect.signature(thing).parameters.values())


def _members(kind):
    own_bases = [base for base in kind.__mro__ if base.__module__.startswith(("orch", "trainers"))]
    names = {name for base in own_bases for name in vars(base)}
    return {name for name in names if not name.startswith(("_", "on_"))}  # Only the Trainer calls the `on_` hooks.


def _parameters(path, parameters):
    required = [
        parameter.name
        for parameter in parameters
        if parameter.default is parameter.empty and "VAR" not in parameter.kind.name
    ]
    yield f"python {path} requires ({', '.join(required)})"
    for position, parameter in enumerate(parameters):
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            yield f"python {path} takes argument {position}: {parameter.name}"
        if parameter.kind is not parameter.POSITIONAL_ONLY:
            plain = isinstance(parameter.default, str | float | int | tuple | None)
            yield f"python {path} takes {parameter.name}={repr(parameter.default) if plain else '...'}"


def json_keys(folder):
    """Runs every command that has `--json`, and yields a fact for each key of its output."""
    shutil.copytree(ROOT / "tests/stores/format-1/store", folder / "old")
    old, new = ("--store", folder / "old"), ("--store", folder / "new")
    tiny, local = write_tiny_recipe(folder, write_tiny_model(folder / "model")), ("--provider", "local")
    (folder / "work").mkdir()
    script = folder / "work" / "script.yaml"
    script.write_text(json.dumps({"command": SCRIPT, "sweep": {"parameters": {"env.A": ["1"]}}}))
    (folder / "prices.csv").write_text("provider,gpu,gpu_count,on_demand_usd_h\nlambda,H100,1,2\nlambda,T4,1,1\n")
    (folder / "asked.txt").write_text("What is 1 plus 1?\n")
    write_rows(folder / "images", 4)
    with_images = (f"--set=model={write_vision_model('qwen3_vl', folder / 'vl')}", "--set=data.path=images/rows.jsonl")
    for arguments in (
        ("doctor", tiny, *local),
        ("data", tiny),
        ("data", tiny, *with_images),
        ("plan", ROOT / "recipes/llama7b_lora.yaml", "--prices", folder / "prices.csv", "--set", "train.steps=9"),
        ("launch", script, *local, *new),
        ("resume", "script", *new),
        ("cancel", "script", *new),
        ("status", *old),
        ("export", "whole", folder / "export", *old),
        ("generate", folder / "model", "asked.txt", "--out", "answers.jsonl", "--max-new-tokens", 1, *local, *new),
        ("checkpoints", "half", *old),
        ("cost", "whole", *old),
        ("report", "whole", "--out", folder, *old),
        ("bench", script, "--seconds", 0, *local, *new),
        ("sweep", script, "--name", "tried", "--promote", *local, *new),
        ("simulate", "--traces", write_traces(folder)),
        ("gc", *old),
        ("delete", "half", "--yes", *old),
    ):
        yield from _keys(orch_json(*arguments, cwd=folder), f"json {arguments[0]} ")
    evaluated = ("--store", shutil.copytree(ROOT / "tests/stores/0.1.0/store", folder / "evaluated"))
    for name, arguments in {
        "data --row": ("data", tiny, "--row", 1),
        "cost (no run)": ("cost", *evaluated),
        "eval": ("eval", "whole", *evaluated),
    }.items():
        yield from _keys(orch_json(*arguments, cwd=folder), f"json {name} ")
    for name, document in _special_documents(folder / "export", evaluated).items():
        yield from _keys(document, f"json {name} ")


def _special_documents(export_folder, store_arguments):
    """Returns, by command, the JSON of states that would take a rented machine, a server or the hub to reach.

    The product's own code builds each document, from a made-up state or with the slow work replaced.
    """
    cooling = cases.heartbeat(cooldown=Cooldown(descents=(Descent(after_step=8, last_step=10, cause="steps"),)))
    state = cases.state(
        cases.attempt(1, cases.SPOT, heartbeat=cooling), cases.attempt(2, cases.ON_DEMAND, standby=True)
    )
    status = Status(cases.spec(train={"schedule": "wsd"}), state, cases.NOW, damage=("An event is lost.",))
    stage = Finding("train", "ok", "It trained.").with_time_and_cost(60, 0.01)
    server_plan = SimpleNamespace(spec=cases.spec(), cost_plan=None)

    def announce_at_once(store, run, port, key, on_ready):
        on_ready()
        return nullcontext()

    with (
        patch("orchestrator.results.serve.plan_server", return_value=server_plan),
        patch("orchestrator.results.serve.tunnel_to_server", announce_at_once),
        patch("orchestrator.cli.inference.run_inference"),
        patch("orchestrator.results.export.export_run", return_value=SimpleNamespace(step=12, bytes=1)),
        patch("orchestrator.results.publish.check_repository"),
        patch("orchestrator.results.publish.push", return_value="https://hub.example/me/tuned"),
    ):
        return {
            "launch": status.to_json(notes=["A row was skipped."]),
            "doctor": {"checks": [doctor._as_json(stage)]},
            "serve": _json_in_this_process("serve", "whole", *store_arguments),
            "export": _json_in_this_process("export", "whole", export_folder, "--push", "me/tuned", *store_arguments),
        }


def _json_in_this_process(*arguments):
    result = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def _keys(value, path):
    if isinstance(value, list):
        yield from (key for item in value for key in _keys(item, f"{path}[]"))
    elif isinstance(value, dict):
        for name, item in value.items():
            yield f"{path}.{name}"
            yield from _keys(item, f"{path}.{name}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        os.environ["ORCH_CACHE"] = os.path.join(temporary, "cache")
        facts = {*commands(), *recipe_keys(), *python_names(), *json_keys(Path(temporary))}
    Path(sys.argv[1]).write_text("".join(f"{fact}\n" for fact in sorted(facts)), encoding="utf-8")
