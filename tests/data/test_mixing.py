"""Tests mixtures, held-out files, the view of one row, and that any number of processes gives the same data."""

import json
from collections import Counter

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.data.mixing import Interleaving
from orchestrator.data.preparation import prepare, warnings_for
from orchestrator.data.prepared import shards
from orchestrator.data.tokenizing import stream
from orchestrator.messages.errors import InputError
from orchestrator.recipe.keys import values_affecting
from orchestrator.recipe.load import load_recipe
from orchestrator.recipe.schema import Recipe
from orchestrator.recipe.tags import SPEED
from tests.data.workspace import ROWS, jsonl, turns
from tests.support import orch, orch_json


def lettered_rows(letter, count):
    return [{"text": f"{letter}{number:04d}"} for number in range(count)]


def mixture(workspace, *entries, **data):
    return Recipe(name="test", model=str(workspace.model), data={"mix": entries, "seq_len": 6} | data)


def entry(workspace, letter, count, **more):
    """Writes `count` rows that begin with `letter`, and returns their entry for `data.mix`."""
    return {"path": str(workspace.write(lettered_rows(letter, count), f"{letter}.jsonl")), **more}


@given(st.lists(st.floats(0.01, 100), min_size=1, max_size=6))
def test_interleaving_keeps_each_share_at_every_point_and_reads_each_source_in_order(weights):
    interleaving, taken = Interleaving(weights), [0] * len(weights)
    for place in range(200):
        source, before = interleaving.locate(place)
        assert before == taken[source]
        taken[source] += 1
        assert all(
            abs(n - (place + 1) * w / sum(weights)) <= len(weights) / 2 for n, w in zip(taken, weights, strict=True)
        )


def test_each_source_has_its_share_and_epochs_of_its_own(workspace, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_TOKENS", 60)
    recipe = mixture(
        workspace, entry(workspace, "a", 30, weight=3), entry(workspace, "b", 100), entry(workspace, "c", 5, weight=2)
    )
    prepared = prepare(recipe)
    reader, tokenizer = workspace.reader(prepared), workspace.tokenizer(prepared)

    def read(steps, batch_size, seed=0):
        return [
            tokenizer.decode(sequence.tokens) for step in steps for sequence in reader.batch(step, batch_size, seed)
        ]

    seen = read(range(1, 11), 12)
    assert Counter(text[0] for text in seen) == {"a": 60, "b": 20, "c": 40}
    assert {(text[0], times) for text, times in Counter(seen).items()} == {("a", 2), ("b", 1), ("c", 8)}
    assert read([7], 12) == seen[72:84] != read([7], 12, seed=1)
    counts = [(source.name, source.rows, source.tokens, round(6 * source.share)) for source in prepared.summary.sources]
    assert counts == [("a.jsonl", 30, 180, 3), ("b.jsonl", 100, 600, 1), ("c.jsonl", 5, 30, 2)]
    assert warnings_for(recipe.changed("train", batch_size=8, epochs=1), prepared) == [
        "At its weight, only 23% of b.jsonl is trained. Raise the weight, or train.epochs."
    ]


def test_the_weights_are_part_of_the_fingerprint_and_a_mixture_of_one_is_its_source(workspace):
    first, second = entry(workspace, "a", 9), entry(workspace, "b", 9)
    assert (
        prepare(mixture(workspace, first, second)).info
        != prepare(mixture(workspace, first, second | {"weight": 2})).info
    )
    assert (
        prepare(mixture(workspace, first, pack=True)).info == prepare(workspace.recipe(first["path"], seq_len=6)).info
    )


def test_sources_of_any_shape_keep_their_own_columns_limits_and_stop_tokens(workspace):
    workspace = workspace.with_template("{% for m in messages %}{{ m.content }}<|eot|>{% endfor %}")
    named = {
        "path": str(workspace.write("Frage;Antwort\nQ;A\nNot;read\n", "a.csv")),
        "prompt": "Frage",
        "completion": "Antwort",
    }
    prepared = prepare(mixture(workspace, named | {"max_rows": 1}, entry(workspace, "b", 9), max_rows=2, pack=False))
    assert [source.rows for source in prepared.summary.sources] == [1, 2]
    assert workspace.stops(prepared) == {"<|eot|>", "</s>"}
    with pytest.raises(InputError, match=r"empty\.jsonl: there is nothing to train on"):
        prepare(mixture(workspace, named, {"path": str(workspace.write("", "empty.jsonl"))}))


def test_each_source_has_its_own_held_out_rows(workspace):
    source_eval_path, shared_eval_path = (
        str(workspace.write(lettered_rows(letter, 2), f"{letter}.jsonl")) for letter in "vw"
    )
    prepared = prepare(
        mixture(
            workspace,
            entry(workspace, "a", 9),
            entry(workspace, "b", 9, eval_path=source_eval_path),
            eval_path=shared_eval_path,
        )
    )
    reader, tokenizer = workspace.reader(prepared), workspace.tokenizer(prepared)
    held_out = [
        [tokenizer.decode(sequence.tokens) for sequence in reader.eval(r.start, len(r))] for r in reader.eval_ranges()
    ]
    assert held_out == [[], ["v0000", "v0001"], ["w0000", "w0001"]]
    assert {text[0] for text in workspace.texts(prepared)} == {"a", "b"}


def test_eval_path_is_never_trained_wherever_it_lies(workspace, hub_server):
    files = {"sft.jsonl": jsonl(ROWS[:2]), "mine.jsonl": jsonl(ROWS[2:])}
    folder = workspace.write_folder("set", files)
    splits = [{"split": "train", "path": "sft.jsonl"}, {"split": "test_sft", "path": "mine.jsonl"}]
    hub_server.push("datasets/owner/set", files, card={"configs": [{"config_name": "default", "data_files": splits}]})
    for path, eval_path in ((folder, folder / "mine.jsonl"), ("owner/set", "owner/set")):
        prepared = prepare(workspace.recipe(path, eval_path=str(eval_path)))
        assert workspace.texts(prepared) == workspace.texts(workspace.prepare(ROWS[:2]))
        assert workspace.texts(prepared, held_out=True) == workspace.texts(workspace.prepare(ROWS[2:]))
    with pytest.raises(InputError, match="none is left to train on"):
        prepare(workspace.recipe(folder / "sft.jsonl", eval_path=str(folder / "sft.jsonl")))
    with pytest.raises(InputError, match="nothing to evaluate on"):
        prepare(workspace.recipe(folder, eval_path=str(workspace.write("", "empty.jsonl"))))


def test_a_mixture_in_a_recipe_is_loaded_overridden_and_validated(workspace):
    workspace.write(ROWS, "a.jsonl")
    path = workspace.write("model: m/m\ndata:\n  mix:\n    - a.jsonl\n    - {path: owner/name, weight: 3}\n", "r.yaml")
    recipe = load_recipe(path, ["data.mix.1.weight=2", "data.mix.1.revision=abc"])
    assert [(source.path, source.weight) for source in recipe.data.mix] == [
        (str(workspace.folder / "a.jsonl"), 1),
        ("owner/name", 2),
    ]
    assert values_affecting(recipe, SPEED) == values_affecting(load_recipe(path, ["data.mix.1.weight=2"]), SPEED)
    assert load_recipe(path, ["data.path=owner/other"]).data.mix == ()
    for setting, message in {
        "data.mix.0.wieght=2": "data.mix.wieght is not a setting. Did you mean weight",
        "data.mix.0.weight=0": "data.mix.weight must be greater",
        "data.mix.2.weight=1": "name an entry of data.mix from 0",
        "data.text=body": "Move it into an entry",
        "data.mix=[]": "data.path is missing",
    }.items():
        with pytest.raises(InputError, match=message):
            load_recipe(path, [setting])


@pytest.mark.slow
def test_the_command_counts_each_source_and_shows_any_row(workspace):
    chat = workspace.write([{"messages": turns("Q1", "A1")}, {"messages": turns("Q2", "")}], "chat.jsonl")
    settings = {"model": str(workspace.model), "data": {"mix": [entry(workspace, "a", 3, weight=3), str(chat)]}}
    recipe = workspace.write(json.dumps(settings), "r.yaml")
    assert [(s["rows"], s["skipped"], s["share"]) for s in orch_json("data", recipe)["sources"]] == [
        (3, 0, 0.75),
        (2, 1, 0.25),
    ]
    assert "75.0%" in orch("data", recipe).stdout
    assert "User: Q1\nAssistant:[[ A1</s>]]" in orch("data", recipe, "--row", "4").stdout
    skipped = orch_json("data", recipe, "--row", "chat.jsonl:2")
    assert (skipped["examples"], skipped["warnings"]) == ([], ["Skipped 1 row (chat.jsonl:2): there is no answer."])
    assert "the data has 5" in orch_json("data", recipe, "--row", "6", code=2)["error"]


@pytest.mark.slow
def test_a_process_pool_gives_the_same_data_reports_the_first_error_and_is_shut_down(workspace, monkeypatch):
    rows = [{"messages": turns(f"Q{n}", "A" * (n % 7))} if n % 3 else {"text": "t" * n} for n in range(300)]
    folder = workspace.write_folder(
        "set", {"a.jsonl": jsonl(rows), "b.txt": "Some words here.\n" * 4000, "c.jsonl": jsonl(ROWS)}
    )
    alone, others = prepare(workspace.recipe(folder, eval_fraction=0.1)), psutil.Process().children()
    for name, value in {"BATCH_BYTES": 900, "POOL_FROM_BYTES": 0, "usable_cores": lambda: 3}.items():
        monkeypatch.setattr(stream, name, value)
    monkeypatch.setenv("ORCH_CACHE", str(workspace.folder / "other-cache"))
    assert prepare(workspace.recipe(folder, eval_fraction=0.1)).summary == alone.summary
    # The pool may also begin after this process has tokenized some rows itself, and has filled its caches.
    for name, value in {"BATCH_BYTES": 200, "POOL_FROM_BYTES": 8000}.items():
        monkeypatch.setattr(stream, name, value)
    monkeypatch.setenv("ORCH_CACHE", str(workspace.folder / "third-cache"))
    assert prepare(workspace.recipe(folder, eval_fraction=0.1)).summary == alone.summary
    with pytest.raises(InputError, match=":301: cannot find"):
        workspace.prepare(jsonl([*rows, {"odd": 1}]) + "not JSON")
    assert psutil.Process().children() == others
