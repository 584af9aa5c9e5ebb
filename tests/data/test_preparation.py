"""Tests the preparation of data: its cache, its upload, held-out rows, limits on rows, and `orch data`."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from orchestrator.data import preparation
from orchestrator.data.preparation import Inputs, check_fit, last_prepared, upload
from orchestrator.defaults.training import total_steps
from orchestrator.messages.errors import InputError
from orchestrator.recipe.load import override
from tests.data.workspace import ROWS
from tests.support import orch, orch_json

NUMBERED = [{"text": f"row {n}"} for n in range(200)]


def test_the_cache_is_used_until_the_content_changes(workspace, monkeypatch):
    text, first = workspace.prepare(NUMBERED, "text.jsonl"), workspace.prepare(ROWS)
    with monkeypatch.context() as patch:
        patch.setattr(preparation, "build", None)
        assert workspace.prepare(ROWS) == first
        assert workspace.prepare(NUMBERED, "text.jsonl") == text
    assert last_prepared(workspace.recipe(workspace.folder / "data.jsonl")) == first.info
    assert last_prepared(workspace.recipe(workspace.folder / "data.jsonl", seq_len=9)) is None
    assert workspace.prepare(ROWS[::-1]).info.fingerprint != first.info.fingerprint
    (first.folder / "train-00000.zst").write_bytes(b"cut")
    assert len(workspace.texts(workspace.prepare(ROWS))) == 3


def test_data_is_uploaded_once(workspace, store):
    upload(workspace.prepare(ROWS), store)
    before = store.list("_data/")
    upload(workspace.prepare(json.dumps(ROWS), "other-name.json"), store)
    assert store.list("_data/") == before
    assert [entry.key.rpartition("/")[2] for entry in before].count("info.json") == 1


def test_held_out_rows_are_never_trained(workspace):
    prepared = workspace.prepare(NUMBERED, eval_fraction=0.1)
    train, held_out = workspace.texts(prepared), workspace.texts(prepared, held_out=True)
    assert sorted(train + held_out) == workspace.texts(workspace.prepare(NUMBERED))
    assert abs(len(held_out) - 20) <= 1
    with pytest.raises(InputError, match="holds out all"):
        workspace.prepare(NUMBERED[:1], eval_fraction=0.1)


def test_a_long_row_is_held_out_whole_and_a_text_file_in_pieces(workspace):
    rows = workspace.prepare([{"text": letter * 39} for letter in "abc"], seq_len=10, eval_fraction=0.1)
    assert {text[0] for text in workspace.texts(rows, held_out=True)} == {"a"}
    assert {text[0] for text in workspace.texts(rows)} == {"b", "c"}
    file = workspace.prepare("".join(f"{n:03}" for n in range(333)), "a.txt", seq_len=10, eval_fraction=0.1).info
    assert abs(file.eval_sequences - 10) <= 1
    assert file.sequences + file.eval_sequences == 100


@pytest.mark.parametrize("max_rows", [1, 2999, 7000, 7001])
def test_rows_of_a_text_file_are_lines_that_are_not_blank(workspace, max_rows):
    lines = [f"this is line {n}" for n in range(7000)]
    prepared = workspace.prepare("\n\n".join(lines), "a.txt", max_rows=max_rows)
    assert prepared.info.rows == min(max_rows, 7000)
    assert prepared.info.fingerprint == workspace.prepare("\n\n".join(lines[:max_rows]), "b.txt").info.fingerprint


def test_max_rows_reads_no_further(workspace):
    assert workspace.prepare('{"text": "ab"}\nnot JSON', max_rows=1).info.rows == 1


@pytest.mark.parametrize(
    ("sets", "steps"),
    [(["train.epochs=1"], 10), (["train.epochs=1.1"], 11), (["train.epochs=0.01"], 1), (["train.steps=3"], 3)],
)
def test_total_steps_follow_the_epochs_or_the_steps_that_are_set(workspace, sets, steps):
    info = workspace.prepare(ROWS).info.model_copy(update={"sequences": 80})
    assert total_steps(override(workspace.recipe("/data"), ["train.batch_size=8", *sets]), info) == steps


def test_data_that_the_model_cannot_take_is_caught(workspace):
    prepared = workspace.prepare(ROWS)

    def fit(*sets, **config):
        model = workspace.write(json.dumps(config), "other/config.json").parent
        return check_fit(override(workspace.recipe("/data"), [f"model={model}", *sets]), prepared)

    fit(vocab_size=258, max_position_embeddings=512)
    fit(vocab_size=100)  # A vocabulary that is too small is enlarged.
    fit("extend_context=512", model_type="llama", max_position_embeddings=16)
    with pytest.raises(InputError, match=r"--set data\.seq_len=16, or extend the context with --set extend_context=\d"):
        fit(model_type="llama", max_position_embeddings=16)
    with pytest.raises(InputError, match=r"--set data\.seq_len=16\.$"):
        fit(model_type="gpt2", n_positions=16)


@pytest.mark.parametrize(
    ("files", "message"),
    [({"config.json": "{}"}, "has no tokenizer.json"), ({"tokenizer.json": "{"}, "Cannot load the tokenizer")],
)
def test_a_missing_or_broken_tokenizer_is_named(workspace, files, message):
    workspace.model = workspace.write_folder("other", files)
    with pytest.raises(InputError, match=message):
        workspace.prepare(ROWS)


def test_the_command_shows_what_is_trained(tiny_recipe):
    shown = orch("data", tiny_recipe, env={"COLUMNS": "80"}).stdout
    assert "User: What is 0 plus 0?\nAssistant:[[ It is 0.</s>]]" in shown
    assert max(map(len, shown.splitlines())) <= 80
    document = orch_json("data", tiny_recipe, "--set", "data.max_rows=2")
    assert [document[key] for key in ("rows", "tokens", "trained_tokens", "skipped")] == [2, 88, 20, 0]
    assert "nothing.csv" in orch_json("data", tiny_recipe, "--set", "data.path=nothing.csv", code=2)["error"]


def test_characters_that_the_terminal_lacks_are_shown_as_escapes(tiny_recipe, tmp_path):
    (rows := tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": "Caf\u00e9?", "completion": "Yes."}))
    program = [sys.executable, "-m", "orchestrator"]
    shown = orch("data", tiny_recipe, "--set", f"data.path={rows}", env={"PYTHONIOENCODING": "ascii"}, program=program)
    assert r"Caf\xe9?" in shown.stdout


def test_neither_torch_nor_transformers_is_imported(tiny_recipe):
    script = (
        "import sys; from orchestrator.data.preparation import prepare;"
        "from orchestrator.recipe.load import load_recipe; prepare(load_recipe(sys.argv[1]));"
        "print([name for name in ('tokenizers', 'torch', 'transformers') if name in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", script, tiny_recipe], text=True) == "['tokenizers']\n"


@pytest.mark.parametrize("module", ["text/decoding.py", "data/tokenizing/encoder.py", "defaults/sequences.py"])
def test_a_change_to_any_code_that_prepares_data_outdates_the_cache(workspace, monkeypatch, module):
    inputs, read = Inputs.of(workspace.recipe(workspace.write(ROWS))), Path.read_bytes
    before = inputs.key()
    monkeypatch.setattr(Path, "read_bytes", lambda path: read(path) + b"#" * path.as_posix().endswith(module))
    assert inputs.key() != before
