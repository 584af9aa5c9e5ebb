"""Every fact that held of a release, as recorded in a file beside this one, still holds."""

import importlib.util
from pathlib import Path

import pytest

from tests.released import surface

STARTED_BY_NAME = [
    *(f"trainers.{name}" for name in ("worker", "train", "export", "prepare", "evaluate", "serve")),
    "orchestrator.supervisor",
]


def broken(kind, facts):
    recorded = {line for path in Path(__file__).parent.glob("*.txt") for line in path.read_text().splitlines()}
    released = {fact for fact in recorded if fact.startswith(kind)}
    assert released
    return sorted(released - set(facts))


def test_commands_and_flags():
    assert broken("command", surface.commands()) == []


def test_recipe_keys():
    """These defaults have changed, as CHANGELOG.md says. Stored runs name their own values."""
    assert [fact.split()[2] for fact in broken("recipe key", surface.recipe_keys())] == [
        *("data.pack", "data.seq_len", "lora.dropout", "train.attention", "train.batch_size")
    ]


@pytest.mark.slow
def test_python_names_and_signatures():
    assert broken("python", surface.python_names()) == []


@pytest.mark.parametrize("module", STARTED_BY_NAME)
def test_the_modules_that_stored_runs_and_machines_start_are_there(module):
    found = importlib.util.find_spec(module)
    assert found and (found.submodule_search_locations is None or importlib.util.find_spec(f"{module}.__main__"))


@pytest.mark.slow
def test_json_keys(tmp_path):
    assert broken("json", surface.json_keys(tmp_path)) == []
