"""Every fact that held of a release, as recorded in a file beside this one, still holds."""

import importlib.util
from pathlib import Path

import pytest

from tests import reference
from tests.released import surface

STARTED_BY_NAME = [
    *(f"trainers.{name}" for name in ("worker", "train", "export", "prepare", "evaluate", "serve", "generate")),
    "orchestrator.supervisor",
]


def broken_facts(kind, facts):
    """Returns the recorded facts of one kind that are not among the present `facts`."""
    recorded = {line for path in Path(__file__).parent.glob("*.txt") for line in path.read_text().splitlines()}
    released = {fact for fact in recorded if fact.startswith(kind)}
    assert released
    return sorted(released - set(facts))


def test_released_commands_and_flags_still_exist():
    assert broken_facts("command", surface.commands()) == []


def test_released_recipe_keys_keep_their_values_and_defaults():
    """Only the defaults listed here have changed, as CHANGELOG.md says. Stored runs keep their own values."""
    assert [fact.split()[2] for fact in broken_facts("recipe key", surface.recipe_keys())] == [
        *("data.pack", "data.seq_len", "lora.dropout", "train.attention", "train.batch_size")
    ]


@pytest.mark.slow
def test_released_python_names_keep_their_signatures():
    assert broken_facts("python", surface.python_names()) == []


@pytest.mark.parametrize("module", STARTED_BY_NAME)
def test_the_modules_that_stored_runs_and_machines_start_are_there(module):
    spec = importlib.util.find_spec(module)
    assert spec and (spec.submodule_search_locations is None or importlib.util.find_spec(f"{module}.__main__"))


@pytest.mark.slow
def test_every_released_or_documented_json_key_is_printed_at_its_place(tmp_path):
    facts = set(surface.json_keys(tmp_path))
    assert broken_facts("json", facts) == []
    assert sorted(reference.unrecorded_json_paths() - reference.json_paths(facts)) == []
