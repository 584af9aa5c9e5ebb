"""Tests that a plan estimates the data's size with a range that holds the real count, or gives no size at all."""

import gzip
import io
import json
import random

import pytest

from orchestrator.data import lookup
from orchestrator.data.measurement import estimate_size
from orchestrator.data.preparation import Inputs, prepare
from orchestrator.launch.smoke import shrink_recipe
from orchestrator.planning import data_amount
from orchestrator.planning.planner import plan
from orchestrator.recipe.load import load_recipe
from orchestrator.storage.open import open_store
from tests.data.workspace import jsonl, turns
from tests.support import orch

pytestmark = pytest.mark.slow


def documents(count, seed=0, chars=150):
    generator = random.Random(seed)
    return [{"text": generator.randbytes(generator.randint(10, chars)).hex(" ", 3)} for _ in range(count)]


def as_parquet(rows, **options):
    import pyarrow.parquet

    stream = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), stream, **options)
    return stream.getvalue()


def as_arrow(rows):
    import pyarrow.ipc

    stream, table = io.BytesIO(), pyarrow.Table.from_pylist(rows)
    with pyarrow.ipc.new_stream(stream, table.schema) as writer:
        writer.write_table(table, max_chunksize=1000)
    return stream.getvalue()


def estimate_for(recipe, *, tokenizer=True):
    inputs = Inputs.of(recipe)
    return estimate_size(inputs.data, inputs.feeds, inputs.tokenizer if tokenizer else None)


ROWS = documents(6000)
FILES = {
    "a.jsonl": lambda: jsonl(ROWS),
    "a.jsonl.gz": lambda: gzip.compress(jsonl(ROWS).encode(), 1),
    "a.json": lambda: json.dumps(ROWS),
    "a.csv": lambda: "text\n" + "\n".join(row["text"] for row in ROWS),
    "a.txt": lambda: "\n".join(row["text"] for row in ROWS),
    "a.arrow": lambda: as_arrow(ROWS),
    "a.parquet": lambda: as_parquet(ROWS, row_group_size=1000),
    "sorted.parquet": lambda: as_parquet(sorted(ROWS, key=lambda row: len(row["text"])), row_group_size=1000),
    "chats.jsonl": lambda: jsonl({"messages": turns(row["text"], row["text"])} for row in ROWS[:3000]),
}


@pytest.mark.parametrize(("name", "settings"), [*((name, {}) for name in FILES), ("a.parquet", {"max_rows": 2500})])
def test_the_range_holds_the_real_count(workspace, name, settings):
    recipe = workspace.recipe(workspace.write(FILES[name](), name), **settings)
    size, real = estimate_for(recipe), prepare(recipe).info
    assert size.sampled_rows < real.rows * 0.6
    for key in ("tokens", "trained_tokens", "sequences"):
        assert size.low < getattr(real, key) / getattr(size.info, key) < size.high, key
    assert size.high < (2 if "sorted" in name else 1.3)


def test_without_a_tokenizer_characters_count_and_the_range_is_wider(workspace):
    size = estimate_for(workspace.recipe(workspace.write(ROWS)), tokenizer=False)
    assert size.info.tokens == pytest.approx(sum(len(row["text"]) / 4 + 1 for row in ROWS), rel=0.05)
    assert size.high > 1.3


@pytest.fixture(scope="module")
def large_file():
    return as_parquet(documents(12_000, chars=2000), data_page_size=1 << 17, write_batch_size=64, use_dictionary=False)


def recipe_file(workspace, path, **data):
    settings = {
        "model": str(workspace.model),
        "method": "pretrain",
        "data": {"path": path} | data,
        "train": {"epochs": 1, "batch_size": 8},
    }
    return workspace.write(json.dumps(settings), "recipe.yaml")


def test_a_corpus_on_the_hub_is_planned_from_a_sample(workspace, hub_server, large_file):
    hub_server.push("datasets/owner/set", {f"{number}.parquet": large_file for number in range(4)})
    whole, part = (
        plan(load_recipe(recipe_file(workspace, "owner/set", max_rows=max_rows))) for max_rows in (None, 6000)
    )
    real = 4 * sum(len(row["text"]) + 1 for row in documents(12_000, chars=2000))
    low, high = whole.job.data_spread
    assert low < real / whole.job.data.tokens < high < 1.2
    assert whole.job.steps == pytest.approx(8 * part.job.steps, rel=0.1)
    assert "from its files' sizes" in whole.notes[-1]
    assert whole.ranked[0].spread == pytest.approx((0.8 * low, 1.4 * high))
    assert (hub_server.downloads, hub_server.ranged_bytes < len(large_file)) == ([], True)


def test_a_smoke_test_fetches_little_of_a_large_file(workspace, hub_server, large_file, s3_url):
    hub_server.push("datasets/owner/set", {"0.parquet": large_file})
    open_store(s3_url).put("0.parquet", large_file)
    infos = [
        prepare(shrink_recipe(load_recipe(recipe_file(workspace, path)))).info
        for path in ("owner/set", f"{s3_url}/0.parquet", str(workspace.write(large_file, "0.parquet")))
    ]
    assert (infos, infos[0].rows) == ([infos[2]] * 3, 256)
    assert (hub_server.downloads, hub_server.ranged_bytes < len(large_file) / 10) == ([], True)


def test_with_no_access_a_plan_has_a_price_for_a_million_tokens_and_no_total(workspace, hub_server):
    hub_server.push("datasets/owner/gated", {"0.jsonl": jsonl(ROWS[:9])}, token="hf_friend")
    path = recipe_file(workspace, "owner/gated", max_rows=50_000)
    document = plan(load_recipe(path, ["limits.budget_usd=0.0001"])).to_json()
    best = document["options"][0]
    assert [best["total_usd"], best["hours"], best["range_usd"], document["project_usd"]] == [None] * 4
    assert best["usd_per_million_tokens"] == pytest.approx(
        best["usd_per_hour"] / best["tokens_per_second"] / 0.0036, rel=0.3
    )
    assert "is gated" in document["notes"][-1]
    shown = orch("plan", path, "--explain").stdout
    assert ("$/M tokens" in shown, "Project" in shown, "steps" in shown) == (True, False, False)


def test_large_data_on_this_computer_is_estimated_until_it_is_prepared(workspace, monkeypatch):
    monkeypatch.setattr(data_amount, "COUNT_UP_TO_BYTES", 1000)
    recipe = load_recipe(recipe_file(workspace, str(workspace.write(ROWS[:500]))))
    assert data_amount.find_data_amount(recipe).note.startswith("The data is about")
    assert (prepare(recipe).info, (1.0, 1.0), "", "") == data_amount.find_data_amount(recipe)[:4]


def test_a_rented_machine_is_proposed_only_for_long_work(workspace, monkeypatch):
    monkeypatch.setattr(lookup, "ESTIMATE_FROM_BYTES", 1000)
    advice = []
    lookup.find_or_prepare(workspace.recipe(workspace.write(ROWS[:500]), max_rows=10**6), None, print, advice.append)
    assert advice == []
    monkeypatch.setattr(lookup, "ADVISE_REMOTE_FROM_S", 1e-6)
    for _ in range(2):  # The second call finds the data in the cache, and gives no advice.
        lookup.find_or_prepare(
            workspace.recipe(workspace.write(ROWS[:500]), max_rows=10**7), None, print, advice.append
        )
    assert ["`orch data RECIPE --remote`" in text for text in advice] == [True]
