"""Tests that a deletion tells runs of one name apart, and removes nothing that another run needs."""

import json
import shutil

import pytest

from orchestrator.cleanup.delete import delete_run, delete_sweep
from orchestrator.launch.create import create_run
from orchestrator.launch.options import LaunchOptions
from orchestrator.launch.prepare import prepare_launch
from orchestrator.launch.resume import resume_run
from orchestrator.lineage import dependants
from orchestrator.messages.errors import InputError, OrchError
from orchestrator.recipe.load import load_recipe
from orchestrator.results.evaluate import RunEvaluation
from orchestrator.runs.journal import is_run
from orchestrator.runs.records import codec
from orchestrator.runs.records.identity import find_spec, write_spec
from orchestrator.runs.records.layout import SweepKeys
from orchestrator.storage.open import open_store
from orchestrator.supervisor.control import cancel
from tests.cleanup.helpers import STORES, old_store, run_and_answer, small_disk
from tests.support import orch, orch_json
from tests.tiny import write_tiny_recipe

MODEL = STORES / "format-1" / "model"


@pytest.fixture
def store(tmp_path):
    """Returns a store with the finished run `whole` and the unfinished run `half`, whose model is on this computer."""
    store = open_store(str(old_store(tmp_path / "store")))
    for run in ("next", "branch"):
        shutil.rmtree(tmp_path / "store" / run)
    for run in ("whole", "half"):
        spec = find_spec(store, run)
        write_spec(store, spec.replace(recipe=spec.recipe.model_copy(update={"model": str(MODEL)})))
    return store


def plan_child(folder, *sets, store=None):
    """Returns the launch plan of a tiny run named `child`, with `sets` applied as `--set` would."""
    return prepare_launch(
        load_recipe(write_tiny_recipe(folder, MODEL), ["name=child", *sets]),
        LaunchOptions(provider="local", store=store),
    )


def replace_by_a_namesake(store, run):
    """Makes the stored run look like a later run of the same name, by changing its run UID."""
    spec = find_spec(store, run)
    write_spec(store, spec.replace(created_at=spec.created_at + 1))


@pytest.mark.parametrize("model", ["run:whole", "run:whole@8"])
@pytest.mark.parametrize("change", [delete_run, replace_by_a_namesake])
def test_a_launch_fails_if_its_parent_run_is_deleted_or_replaced_after_planning(store, tmp_path, model, change):
    launch_plan = plan_child(tmp_path, f"model={model}")
    change(store, "whole")
    with pytest.raises(InputError, match=r"child starts from whole, .* has been deleted"):
        create_run(launch_plan)
    assert not is_run(store, "child")


def test_a_child_that_is_stored_during_its_parents_deletion_is_removed_again(store, tmp_path, monkeypatch):
    launch_plan = plan_child(tmp_path, "model=run:whole@8")

    def delete_first(store, spec):
        delete_run(store, "whole")
        write_spec(store, spec)

    monkeypatch.setattr("orchestrator.launch.create.write_spec", delete_first)
    with pytest.raises(InputError, match="has been deleted"):
        create_run(launch_plan)
    assert not is_run(store, "child")


def test_no_child_is_stored_once_a_deletion_has_looked_for_children(store, tmp_path, monkeypatch):
    launch_plan = plan_child(tmp_path, "model=run:whole@8")

    def then_launch(store, run):
        dependants.check_unneeded(store, run)
        with pytest.raises(InputError, match="is being deleted"):
            create_run(launch_plan)

    monkeypatch.setattr("orchestrator.cleanup.delete.check_unneeded", then_launch)
    delete_run(store, "whole")
    assert not is_run(store, "child")


def test_a_running_evaluation_keeps_its_run_from_deletion_and_more_training(store, tmp_path):
    (tmp_path / "prompts.txt").write_text("What is 1 plus 1?\n")
    evaluation = RunEvaluation(store, "half", 4, [f"eval.path={tmp_path / 'prompts.txt'}"])
    evaluation_run = create_run(evaluation.plan(LaunchOptions())).name
    with pytest.raises(InputError, match=f"half is in use by {evaluation_run}"):
        delete_run(store, "half")
    with pytest.raises(InputError, match=f"{evaluation_run} needs the checkpoint of step 4"):
        resume_run(store, "half")
    cancel(store, evaluation_run)
    delete_run(store, "half")


@pytest.mark.parametrize("key", ["model", "data.path", "env.INPUT"])
def test_a_run_whose_files_a_child_uses_is_not_deleted_however_the_stores_path_is_spelled(store, tmp_path, key):
    (output,) = (tmp_path / "store").glob("whole/attempts/*/output")
    shutil.copytree(MODEL, output / "model")
    (output / "rows.jsonl").write_text((json.dumps({"prompt": "One?", "completion": "Two."}) + "\n") * 64)
    (tmp_path / "link").symlink_to(tmp_path / "store")
    path = tmp_path / "link" / output.relative_to(store.url) / ("model" if key == "model" else "rows.jsonl")
    create_run(plan_child(tmp_path, f"{key}={path}"))
    (tmp_path / "store").rename(tmp_path / "moved")
    with pytest.raises(InputError, match="by child"):
        delete_run(open_store(str(tmp_path / "moved")), "whole")


def test_in_a_moved_store_a_child_finds_its_parents_files(store, tmp_path):
    shutil.copytree(STORES / "0.1.0" / "store" / "next", tmp_path / "store" / "next")
    create_run(plan_child(tmp_path, "model=run:whole"))
    moved = (tmp_path / "store").rename(tmp_path / "moved")
    (output,) = moved.glob("whole/attempts/*/output")
    (tokenizer,) = moved.glob(f"_data/{find_spec(open_store(str(moved)), 'whole').data.fingerprint}/tokenizer")
    for run in ("next", "child"):
        recipe = find_spec(open_store(str(moved)), run).recipe
        assert (recipe.start.adapter, recipe.tokenizer) == (str(output), str(tokenizer))


@pytest.mark.long
@pytest.mark.parametrize("run", ["next", "branch"])
def test_a_child_of_0_1_0_resumes_in_a_moved_store(tmp_path, run):
    store = old_store(tmp_path / "store")
    status = orch_json("resume", run, "--set", f"model={MODEL}", "--store", store)
    assert (status["state"], status["attempts"][-1]["from_step"]) == ("succeeded", 4)


def test_a_run_that_takes_the_name_during_the_question_is_not_deleted(store):
    code, stderr = run_and_answer(
        "delete", "half", "--store", store.url, answer="y", meanwhile=lambda: replace_by_a_namesake(store, "half")
    )
    assert (code, is_run(store, "half")) == (1, True) and "is another" in stderr


def test_a_cancel_leaves_a_run_alone_that_has_taken_the_name(store):
    run_uid = find_spec(store, "half").run_uid
    replace_by_a_namesake(store, "half")
    with pytest.raises(OrchError, match="is another"):
        cancel(store, "half", run_uid=run_uid)


@pytest.mark.parametrize("parent", ["whole@8", "whole"])
def test_a_stopped_sweep_keeps_the_parent_of_trials_that_have_not_started(store, tmp_path, parent):
    spec = plan_child(tmp_path, f"model=run:{parent}").spec
    spec = spec if "@" in parent else spec.replace(uploads={"adapter": "_uploads/copy/"})
    codec.write(store, SweepKeys("rates").planned("child"), spec.replace(group="rates"))
    with pytest.raises(InputError, match="orch delete rates --sweep"):
        delete_run(store, "whole")
    delete_sweep(store, "rates")
    delete_run(store, "whole")
    assert not is_run(store, "whole")


@pytest.mark.slow
def test_on_a_full_disk_eval_names_the_cause_and_delete_makes_room(tmp_path):
    (tmp_path / "prompts.txt").write_text("What is 1 plus 1?\n")
    with small_disk(tmp_path / "disk") as fill:
        store, env = old_store(tmp_path / "disk" / "store"), {"ORCH_CACHE": str(tmp_path / "disk" / "cache")}
        fill()
        stderr = orch("eval", "half", "--path", tmp_path / "prompts.txt", "--store", store, env=env, code=1).stderr
        assert "disk is full" in stderr and "Traceback" not in stderr
        orch("delete", "half", "--yes", "--store", store, env=env)
        assert not (store / "half").exists() and (store / "whole" / "run.json").exists()
