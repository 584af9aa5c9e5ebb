"""Tests that no copy in a folder store or in the cache is readable by more people than its source."""

import os
import stat
from pathlib import Path

import pytest

from orchestrator.launch.create import create_run
from orchestrator.launch.options import LaunchOptions
from orchestrator.launch.prepare import prepare_launch
from orchestrator.recipe.load import load_recipe
from orchestrator.system.cache import cache_dir
from tests.cli.script_run import ScriptRun


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def uploaded_modes(run):
    spec = create_run(prepare_launch(load_recipe(run.recipe), LaunchOptions(provider="local")))
    return {path.name: mode(path) for path in Path(run.store, spec.uploads["workdir"]).rglob("*.*")}


def test_private_files_and_files_in_private_folders_stay_private(tmp_path):
    run = ScriptRun(tmp_path, tmp_path / "store")
    (run.recipe.parent / "notes.txt").touch(0o600)
    (run.recipe.parent / "group.txt").touch(0o640)
    (run.recipe.parent / "own").mkdir(0o700)
    (run.recipe.parent / "own" / "plan.txt").touch()
    expected = {"job.py": 0o644, "notes.txt": 0o600, "group.txt": 0o640, "plan.txt": 0o600}
    assert expected.items() <= uploaded_modes(run).items()


@pytest.mark.parametrize(("store_mode", "script_mode"), [(0o755, 0o600), (0o2775, 0o640)])
def test_files_in_a_private_home_are_shared_only_with_the_team_that_shares_the_store(tmp_path, store_mode, script_mode):
    (tmp_path / "home").mkdir(0o700)
    (tmp_path / "store").mkdir()
    (tmp_path / "store").chmod(store_mode)
    run = ScriptRun(tmp_path / "home", tmp_path / "store")
    (run.recipe.parent / "notes.txt").touch(0o600)
    modes = uploaded_modes(run)
    assert (modes["job.py"], modes["notes.txt"]) == (script_mode, 0o600)


@pytest.mark.parametrize("source_mode", [0o600, 0o644])
def test_prepared_data_and_prompts_are_as_private_as_their_file(tiny_recipe, tmp_path, source_mode):
    (tmp_path / "sums.jsonl").chmod(source_mode)
    sets = [f"eval.path={tmp_path / 'sums.jsonl'}", "eval.max_rows=4"]
    spec = create_run(prepare_launch(load_recipe(tiny_recipe, sets), LaunchOptions(provider="local")))
    copies = [*(tmp_path / "store").glob("_data/*/*.zst"), tmp_path / "store" / spec.uploads["eval"] / "order.json"]
    assert len(copies) > 1 and {mode(path) for path in copies} == {source_mode}


def test_the_cache_is_closed_to_others_even_where_an_earlier_version_made_it(tmp_path, monkeypatch):
    monkeypatch.setenv("ORCH_CACHE", str(tmp_path))
    (tmp_path / "data").mkdir(0o755)
    assert mode(cache_dir("data/orders/1").parents[1]) == mode(cache_dir("logs")) == 0o700
