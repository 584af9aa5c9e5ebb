"""Tests that a run's name which is given by a flag stays text, whatever YAML would make of it."""

import json

import pytest

from orchestrator.messages.errors import InputError
from orchestrator.recipe.load import dump_recipe, load_recipe
from tests.support import orch_json


@pytest.fixture
def recipe(tmp_path):
    (file := tmp_path / "job.yaml").write_text(json.dumps({"command": "true", "checkpoint": {"store": "store"}}))
    return file


@pytest.mark.slow
def test_a_run_may_be_called_null(recipe):
    assert orch_json("launch", recipe, "--provider", "local", "--name", "null")["state"] == "succeeded"
    assert (recipe.parent / "store" / "null" / "run.json").exists()


@pytest.mark.parametrize("name", ["null", "Null", "true", "1e3", "007"])
def test_a_name_stays_as_it_was_typed(recipe, name):
    recipe.write_text(dump_recipe(load_recipe(recipe, [f"name={name}"])))
    assert load_recipe(recipe).name == name


@pytest.mark.parametrize("name", ["~", "[a]", "{", ""])
def test_the_error_for_a_bad_name_says_what_a_name_may_be(recipe, name):
    with pytest.raises(InputError, match="name must be up to"):
        load_recipe(recipe, [f"name={name}"])
