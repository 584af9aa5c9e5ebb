"""Mixtures, held-out files, single rows, and the same result on any number of processes."""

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
from tests.data.kit import ROWS, jsonl, turns
from tests.support import orch, orch_json


def lettered(letter, count):
    return [{"text": f"{letter}{number:04d}"} for number in range(count)]


def mixture(kit, *entries, **data):
    return Recipe(name="test", model=str(kit.model), data={"mix": entries, "seq_len": 6} | data)


def entry(kit, letter, count, **more):
    return {"path": str(kit.write(lettered(letter, count), f"{letter}.jsonl")), **more}


@given(st.lists(st.floats(0.01, 100), min_size=1, max_size=6))
def test_every_stretch_has_each_share_and_each_source_goes_on_in_order(weights):
    interleaving, taken = Interleaving(weights), [0] * len(weights)
    for place in range(200):
        source, before = interleaving.locate(place)
        assert before == taken[source]
        taken[source] += 1
        assert all(
            abs(n - (place + 1) * w / sum(weights)) <= len(weights) / 2 for n, w in zip(taken, weights, strict=True)
        )


def test_each_source_has_its_share_and_epochs_of_its_own(kit, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_TOKENS", 60)
    recipe = mixture(kit, entry(kit, "a", 30, weight=3), entry(kit, "b", 100), entry(kit, "c", 5, weight=2))
    prepared = prepare(recipe)
    reader, tokenizer = kit.reader(prepared), kit.tokenizer(prepared)

    def read(steps, batch_size, seed=0):
        return [tokenizer.decode(each.tokens) for step in steps for each in reader.batch(step, batch_size, seed)]

    seen = read(range(1, 11), 12)
    assert Counter(text[0] for text in seen) == {"a": 60, "b": 20, "c": 40}
    assert {(text[0], times) for text, times in Counter(seen).items()} == {("a", 2), ("b", 1), ("c", 8)}
    assert read([7], 12) == seen[72:84] != read([7], 12, seed=1)
    counts = [(each.name, each.rows, each.tokens, round(6 * each.share)) for each in prepared.summary.sources]
    assert counts == [("a.jsonl", 30, 180, 3), ("b.jsonl", 100, 600, 1), ("c.jsonl", 5, 30, 2)]
    assert warnings_for(recipe.changed("train", batch_size=8, epochs=1), prepared) == [
        "At its weight, only 23% of b.jsonl is trained. Raise the weight, or train.epochs."
    ]


def test_the_weights_are_part_of_the_fingerprint_and_a_mixture_of_one_is_its_source(kit):
    first, second = entry(kit, "a", 9), entry(kit, "b", 9)
    assert prepare(mixture(kit, first, second)).info != prepare(mixture(kit, first, second | {"weight": 2})).info
    assert prepare(mixture(kit, first, pack=True)).info == prepare(kit.recipe(first["path"], seq_len=6)).info


def test_sources_of_any_shape_keep_their_own_columns_limits_and_stop_tokens(kit):
    kit = kit.with_template("{% for m in messages %}{{ m.content }}<|eot|>{% endfor %}")
    named = {
        "path": str(kit.write("Frage;Antwort\nQ;A\nNot;read\n", "a.csv")),
        "prompt": "Frage",
        "completion": "Antwort",
    }
    prepared = prepare(mixture(kit, named | {"max_rows": 1}, entry(kit, "b", 9), max_rows=2, pack=False))
    assert [each.rows for each in prepared.summary.sources] == [1, 2]
    assert kit.stops(prepared) == {"<|eot|>", "</s>"}
    with pytest.raises(InputError, match=r"empty\.jsonl: there is nothing to train on"):
        prepare(mixture(kit, named, {"path": str(kit.write("", "empty.jsonl"))}))


def test_each_source_has_its_own_held_out_rows(kit):
    own, whole = (str(kit.write(lettered(letter, 2), f"{letter}.jsonl")) for letter in "vw")
    prepared = prepare(mixture(kit, entry(kit, "a", 9), entry(kit, "b", 9, eval_path=own), eval_path=whole))
    reader, tokenizer = kit.reader(prepared), kit.tokenizer(prepared)
    held_out = [[tokenizer.decode(each.tokens) for each in reader.eval(r.start, len(r))] for r in reader.eval_ranges()]
    assert held_out == [[], ["v0000", "v0001"], ["w0000", "w0001"]]
    assert {text[0] for text in kit.texts(prepared)} == {"a", "b"}


def test_eval_path_is_never_trained_wherever_it_lies(kit, server):
    files = {"sft.jsonl": jsonl(ROWS[:2]), "mine.jsonl": jsonl(ROWS[2:])}
    folder = kit.write_folder("set", files)
    splits = [{"split": "train", "path": "sft.jsonl"}, {"split": "test_sft", "path": "mine.jsonl"}]
    server.push("datasets/owner/set", files, card={"configs": [{"config_name": "default", "data_files": splits}]})
    for path, eval_path in ((folder, folder / "mine.jsonl"), ("owner/set", "owner/set")):
        prepared = prepare(kit.recipe(path, eval_path=str(eval_path)))
        assert kit.texts(prepared) == kit.texts(kit.prepare(ROWS[:2]))
        assert kit.texts(prepared, held_out=True) == kit.texts(kit.prepare(ROWS[2:]))
    with pytest.raises(InputError, match="none is left to train on"):
        prepare(kit.recipe(folder / "sft.jsonl", eval_path=str(folder / "sft.jsonl")))
    with pytest.raises(InputError, match="nothing to evaluate on"):
        prepare(kit.recipe(folder, eval_path=str(kit.write("", "empty.jsonl"))))


def test_a_mixture_in_a_recipe(kit):
    kit.write(ROWS, "a.jsonl")
    path = kit.write("model: m/m\ndata:\n  mix:\n    - a.jsonl\n    - {path: owner/name, weight: 3}\n", "r.yaml")
    recipe = load_recipe(path, ["data.mix.1.weight=2", "data.mix.1.revision=abc"])
    assert [(each.path, each.weight) for each in recipe.data.mix] == [
        (str(kit.folder / "a.jsonl"), 1),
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
def test_the_command_counts_each_source_and_shows_any_row(kit):
    chat = kit.write([{"messages": turns("Q1", "A1")}, {"messages": turns("Q2", "")}], "chat.jsonl")
    settings = {"model": str(kit.model), "data": {"mix": [entry(kit, "a", 3, weight=3), str(chat)]}}
    recipe = kit.write(json.dumps(settings), "r.yaml")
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
def test_other_processes_give_the_same_data_and_the_first_fault_and_are_ended(kit, monkeypatch):
    rows = [{"messages": turns(f"Q{n}", "A" * (n % 7))} if n % 3 else {"text": "t" * n} for n in range(300)]
    folder = kit.write_folder(
        "set", {"a.jsonl": jsonl(rows), "b.txt": "Some words here.\n" * 4000, "c.jsonl": jsonl(ROWS)}
    )
    alone, others = prepare(kit.recipe(folder, eval_fraction=0.1)), psutil.Process().children()
    for name, value in {"BATCH_BYTES": 900, "POOL_FROM_BYTES": 0, "usable_cores": lambda: 3}.items():
        monkeypatch.setattr(stream, name, value)
    monkeypatch.setenv("ORCH_CACHE", str(kit.folder / "other-cache"))
    assert prepare(kit.recipe(folder, eval_fraction=0.1)).summary == alone.summary
    with pytest.raises(InputError, match=":301: cannot find"):
        kit.prepare(jsonl([*rows, {"odd": 1}]) + "not JSON")
    assert psutil.Process().children() == others
