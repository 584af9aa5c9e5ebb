"""Tests that `orch data --remote` resumes a run without asking only within the budget that was agreed for it."""

from contextlib import suppress
from types import SimpleNamespace

import pytest

from orchestrator.cli import data_remote
from orchestrator.recipe.schema import Recipe


class Resumed(Exception):
    """Stops the command at the point where it would resume the run."""


@pytest.mark.parametrize(
    ("began_on", "finished", "provider", "budget_usd", "asked"),
    [
        ("local", True, "aws", 500, [500]),
        ("local", False, "aws", 3, [3]),
        ("local", True, "local", 500, []),
        ("local", True, None, 500, []),
        ("aws", False, None, 500, [500]),
        ("aws", False, "aws", 3, []),
        ("aws", False, None, None, []),
        ("aws", True, None, None, [3]),
        ("aws", True, "local", 3, []),
    ],
)
def test_the_user_is_asked_before_a_resumed_run_spends_more(
    monkeypatch, began_on, finished, provider, budget_usd, asked
):
    def resume(*args, **options):
        raise Resumed

    recipe = Recipe(name="data", command="true", compute={"providers": [began_on]}, limits={"budget_usd": budget_usd})
    spec = SimpleNamespace(recipe=recipe, billed=began_on == "aws", local=began_on == "local", budget_usd=3)
    state = SimpleNamespace(state="failed" if finished else "running", finished=finished)
    job, questions = SimpleNamespace(has_run=lambda: True, store=None, run="data"), []
    monkeypatch.setattr(data_remote, "RemotePreparation", lambda *args: job)
    monkeypatch.setattr(data_remote, "read_status", lambda *args: SimpleNamespace(spec=spec, state=state, spent_usd=0))
    monkeypatch.setattr(data_remote, "resume_run", resume)
    monkeypatch.setattr(data_remote.output, "confirm_renting", lambda usd, yes: questions.append(usd))
    with suppress(Resumed):
        data_remote.prepare_remotely(recipe, None, provider, yes=False, as_json=False)
    assert questions == asked
