"""Every fact that held of a release, as recorded in a file beside this one, still holds."""

from pathlib import Path

import pytest

from tests.released import surface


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
    """The manual shows neither of these: one is a hook that only the Trainer calls, and the other is internal."""
    changed = {fact.split()[1] for fact in broken("python", surface.python_names())}
    assert changed == {"orch.OrchCallback.on_evaluate", "orchestrator.data.total_steps"}


@pytest.mark.slow
def test_json_keys(tmp_path):
    assert broken("json", surface.json_keys(tmp_path)) == []
