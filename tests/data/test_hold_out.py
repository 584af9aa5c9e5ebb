"""Tests that no evaluated or held-out row is trained, however it got into the training data."""

import pytest

from orchestrator.data import hold_out
from orchestrator.data.preparation import prepare
from orchestrator.messages.errors import InputError
from orchestrator.recipe.schema import Recipe
from tests.data.workspace import turns

ROWS = [{"prompt": f"Berth of boat {n}?", "completion": f"Berth {n * 7 % 23}."} for n in range(20)]


def boat_numbers(workspace, prepared, held_out=False):
    """Returns the number of the boat in each example, which identifies its row."""
    return [int(text.partition("boat ")[2].partition("?")[0]) for text in workspace.texts(prepared, held_out)]


@pytest.mark.parametrize("remembered", [200_000, 3])
def test_copies_of_a_held_out_row_are_not_trained(workspace, monkeypatch, remembered):
    monkeypatch.setattr(hold_out, "_MAX_REMEMBERED_KEYS", remembered)
    prepared = workspace.prepare(ROWS * 4, f"{remembered}.jsonl", eval_fraction=0.25)
    trained, held_out = boat_numbers(workspace, prepared), boat_numbers(workspace, prepared, held_out=True)
    assert held_out and not set(trained) & set(held_out)
    assert len(trained) + len(held_out) + prepared.info.removed == 80


def test_a_row_of_eval_path_is_removed_in_any_format_and_counted(workspace):
    as_chats = [{"messages": turns(row["prompt"] + " ", row["completion"])} for row in ROWS[15:]]
    prepared = workspace.prepare(ROWS + ROWS[-1:], eval_path=str(workspace.write(as_chats, "five.jsonl")))
    assert sorted(boat_numbers(workspace, prepared)) == list(range(15)) and prepared.info.removed == 6
    assert prepared.notes == ("Removed 6 rows from training, as the same rows are evaluated or held out.",)


def test_the_held_out_rows_of_one_source_are_removed_from_every_source(workspace):
    first, second, five = (
        str(workspace.write(rows, name))
        for rows, name in ((ROWS, "a.jsonl"), (ROWS[:3], "b.jsonl"), (ROWS[15:], "c.jsonl"))
    )
    mix = [{"path": first}, {"path": second, "eval_path": five}]
    assert (
        max(boat_numbers(workspace, prepare(Recipe(name="mix", model=str(workspace.model), data={"mix": mix})))) == 14
    )


@pytest.mark.parametrize("layout", ["inside the folder", "a copy", "the first rows of the same file"])
def test_the_rows_of_an_evaluation_are_removed(workspace, layout):
    folder = workspace.write_folder("folder", {"chats.jsonl": ROWS[5:], "questions.jsonl": ROWS[:5]})
    whole = workspace.write(ROWS)
    path, prompts = (folder if layout == "inside the folder" else whole), folder / "questions.jsonl"
    settings = {"path": str(whole), "max_rows": 5} if "same file" in layout else {"path": str(prompts), "max_rows": 2}
    prepared = prepare(workspace.recipe(path).changed("eval", **settings))
    assert sorted(boat_numbers(workspace, prepared)) == list(range(5, 20)) and prepared.info.removed == 5
    assert "Removed 5 rows" in prepared.notes[0]


def test_a_pair_is_removed_with_its_chosen_answer(workspace):
    pairs = [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": "No."} for row in ROWS]
    recipe = workspace.recipe(workspace.write(pairs)).model_copy(update={"objective": "dpo"})
    prepared = prepare(recipe.changed("eval", path=str(workspace.write(ROWS[:5], "five.jsonl"))))
    assert (prepared.info.removed, prepared.info.examples, min(boat_numbers(workspace, prepared))) == (5, 15, 5)


def test_evaluating_all_of_the_training_data_is_refused(workspace):
    path = workspace.write(ROWS)
    with pytest.raises(InputError, match="all of its rows are evaluated too"):
        prepare(workspace.recipe(path).changed("eval", path=str(path)))


@pytest.mark.parametrize("name", ["sorted.jsonl", "folder"])
def test_a_sample_of_rows_is_spread_over_all_of_the_data(workspace, name):
    rows = [{"prompt": f"Berth of boat {n}?", "completion": "Here."} for n in range(2000)]
    files = {f"{part}.jsonl": rows[500 * part : 500 * part + 500] for part in range(4)}
    prepared = prepare(
        workspace.recipe(
            workspace.write_folder(name, files) if name == "folder" else workspace.write(rows, name), sample_rows=100
        )
    )
    tenths = [boat // 200 for boat in boat_numbers(workspace, prepared)]
    assert all(8 <= tenths.count(tenth) <= 12 for tenth in range(10))
    assert prepared.info.sampled_share == pytest.approx(0.05, rel=0.05)
