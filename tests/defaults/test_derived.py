"""Tests the settings that are derived for a recipe which names only a model and its data."""

import json
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.data import measurement
from orchestrator.data.preparation import prepare
from orchestrator.defaults.training import derive_settings, total_steps
from orchestrator.launch.options import LaunchOptions
from orchestrator.launch.prepare import prepare_launch
from orchestrator.messages.errors import InputError
from orchestrator.planning import planner
from orchestrator.recipe.load import override
from orchestrator.recipe.schema import Recipe
from orchestrator.runs.records import codec
from orchestrator.runs.records.spec import RunSpec
from orchestrator.runs.records.training_inputs import DataInfo
from tests.data.workspace import DataWorkspace
from tests.planning.builders import plan, row
from tests.support import orch, orch_json


@pytest.fixture
def workspace(tmp_path, tiny_model):
    """Returns a workspace whose model has room for 16,384 tokens, and takes each character as one token."""
    model = shutil.copytree(tiny_model, tmp_path / "model")
    config = json.loads((model / "config.json").read_text()) | {"max_position_embeddings": 16_384}
    (model / "config.json").write_text(json.dumps(config))
    return DataWorkspace(tmp_path, model)


def rows(count, length=20, start=0):
    return [{"prompt": f"Q{n}", "completion": f"{n} ".ljust(length, "a")} for n in range(start, start + count)]


def minimal_recipe(workspace, content, *sets, name="data.jsonl"):
    """Writes the data, and returns a recipe that sets only the model, the data and `sets`."""
    return override(
        Recipe(name="bare", model=str(workspace.model), data={"path": str(workspace.write(content, name))}), sets
    )


def derived_recipe_and_info(recipe):
    info = prepare(recipe).info
    return derive_settings(recipe, info).recipe, info


def data_info(sequences, tokens_per_sequence=100, **more):
    tokens = sequences * tokens_per_sequence
    counts = {"rows": sequences, "tokens": tokens, "trained_tokens": tokens, "sequences": sequences}
    return DataInfo(fingerprint="f", skipped=0, truncated=0, eval_sequences=0, seq_len=2048, **counts).replace(**more)


def hub_recipe(model="meta-llama/Llama-2-7b-hf", *sets):
    return override(Recipe(name="bare", model=model, data={"path": "owner/rows"}), sets)


@pytest.mark.parametrize("count", [3, 16, 21, 91, 200, 1319])
def test_small_data_gets_enough_steps_and_no_batch_of_identical_sequences(workspace, count):
    recipe = minimal_recipe(workspace, rows(count))
    completed, info = derived_recipe_and_info(recipe)
    steps, reader = total_steps(completed, info), workspace.reader(prepare(recipe))
    assert steps >= 30 and steps * completed.batch_size <= 10 * count and info.sequences == count
    for step in range(1, steps + 1):
        assert len({sequence.tokens.tobytes() for sequence in reader.batch(step, completed.batch_size, 0)}) >= min(
            2, completed.batch_size
        )


@given(st.integers(1, 10**9), st.integers(2, 2048), st.sampled_from(["lora", "full", "pretrain"]))
def test_any_amount_of_data_gets_a_batch_that_it_fills_and_a_warm_up_that_ends(sequences, tokens_per_sequence, method):
    info = data_info(sequences, tokens_per_sequence)
    recipe = derive_settings(hub_recipe("meta-llama/Llama-2-7b-hf", f"method={method}"), info).recipe
    steps = total_steps(recipe, info)
    assert recipe.batch_size <= max(1, sequences // 4) and steps >= min(30, 10 * sequences)
    assert 1 <= recipe.train.warmup_steps <= max(1, steps // 10)


@pytest.mark.parametrize(("count", "epochs"), [(3, 10), (20, 2), (100, 1.5), (30_000, 1.5), (30_001, 1)])
def test_a_whole_second_epoch_is_only_for_data_that_needs_the_steps(count, epochs):
    assert derive_settings(hub_recipe(), data_info(count)).recipe.train.epochs == epochs


def test_much_data_is_packed_and_read_once(workspace):
    completed, info = derived_recipe_and_info(
        minimal_recipe(workspace, [{"text": row["completion"]} for row in rows(31_000)])
    )
    assert (completed.data.pack, completed.train.epochs) == (
        True,
        1,
    ) and info.tokens / info.sequences / info.seq_len > 0.85
    assert total_steps(completed, info) > 200


def test_a_short_text_is_split_into_enough_sequences(workspace):
    completed, info = derived_recipe_and_info(
        minimal_recipe(workspace, " ".join(map(str, range(2000))), name="short.txt")
    )
    assert info.sequences > 20 and total_steps(completed, info) >= 30


@pytest.mark.parametrize("kind", ["chat", "text"])
def test_long_rows_are_trained_whole_where_the_model_has_room(workspace, kind):
    long = [rows(1, 2000 + 30 * n, n)[0] for n in range(100)]
    completed, info = derived_recipe_and_info(
        minimal_recipe(workspace, long if kind == "chat" else [{"text": long_row["completion"]} for long_row in long])
    )
    assert (info.skipped, info.truncated, info.sequences) == (0, 0, 100) and 4970 < completed.data.seq_len < 5100


@pytest.mark.parametrize("count", [19, 400])
def test_one_very_long_row_does_not_set_the_sequence_length(workspace, count):
    prepared = prepare(minimal_recipe(workspace, rows(count) + rows(1, 12_000, count)))
    assert (prepared.info.seq_len, prepared.info.truncated, prepared.summary.problem) == (64, 1, "")
    assert f"data.jsonl:{count + 1}" in prepared.notes[0]


def test_the_long_rows_of_a_small_source_are_no_outliers(workspace):
    paths = workspace.write(rows(3000), "short.jsonl"), workspace.write(rows(20, 9000), "long.jsonl")
    info = prepare(
        Recipe(name="mix", model=str(workspace.model), data={"mix": [{"path": str(path)} for path in paths]})
    ).info
    assert info.truncated == 0


def test_long_rows_that_a_sample_misses_are_found(workspace, monkeypatch):
    monkeypatch.setattr(measurement, "MEASURE_ALL_UP_TO_BYTES", 0)
    monkeypatch.setattr("orchestrator.data.sampling._SAMPLE_BYTES", 2000)
    info = prepare(minimal_recipe(workspace, rows(100) + rows(10, 3000, 100) + rows(500, start=130))).info
    assert info.truncated == 0 and info.seq_len == 3072


@pytest.mark.parametrize(
    "long", [{"prompt": "Q", "completion": "a" * 17_000}, {"prompt": "Q" * 17_000, "completion": "a"}]
)
def test_nothing_is_launched_on_many_lost_rows_until_the_user_chooses(workspace, long):
    recipe, store = minimal_recipe(workspace, rows(48) + [long] * 2), str(workspace.folder / "store")
    with pytest.raises(InputError, match=r"2 of the 50 rows would be cut.*room for 16,384 tokens") as refusal:
        prepare_launch(recipe, LaunchOptions(store=store, provider="local"))
    data = prepare_launch(
        override(recipe, str(refusal.value).split()[-1:]), LaunchOptions(store=store, provider="local")
    ).spec.data
    assert data.skipped + data.truncated == 2


@pytest.mark.parametrize(
    "sets",
    [
        ["data.seq_len=2048", "data.pack=true", "train.batch_size=8", "train.epochs=1", "train.warmup_steps=0"],
        ["train.steps=2", "train.warmup_ratio=0", "train.learning_rate=2e-4", "lora.alpha=4", "data.pack=false"],
    ],
)
def test_a_value_that_is_set_is_never_changed(workspace, sets):
    recipe = minimal_recipe(workspace, rows(40), *sets)
    completed, derived = derive_settings(recipe, prepare(recipe).info)
    assert override(completed, sets) == completed
    assert {setting.key for setting in derived}.isdisjoint(assignment.partition("=")[0] for assignment in sets)


def test_a_recipe_that_sets_its_steps_and_their_size_is_packed_if_that_fills_a_batch(workspace):
    sets = ["data.seq_len=256", "train.steps=50", "train.batch_size=4"]
    assert [
        derived_recipe_and_info(minimal_recipe(workspace, rows(count), *sets))[0].data.pack for count in (10, 100)
    ] == [False, True]


def test_the_learning_rate_falls_with_the_width_and_not_with_the_rank():
    def rate(model, *sets):
        return derive_settings(hub_recipe(model, *sets), data_info(1000)).recipe.train.learning_rate

    small, usual = "HuggingFaceTB/SmolLM2-135M", "meta-llama/Llama-2-7b-hf"
    assert (rate(small), rate(usual), rate(usual, "lora.rank=128"), rate(usual, "method=full")) == (
        8e-4,
        3e-4,
        3e-4,
        2e-5,
    )
    assert rate(usual, "lora.alpha=128") == 1.5e-4 and rate(usual, "lora.use_rslora=true") == 3e-4


@pytest.mark.parametrize(
    ("sets", "adapts"), [([], True), (["lora.dropout=0.1"], None), (["lora.targets=q_proj"], None)]
)
def test_experts_are_adapted_where_nothing_rules_it_out(sets, adapts):
    assert derive_settings(hub_recipe("mistralai/Mixtral-8x7B-v0.1", *sets), None).recipe.lora.experts is adapts
    assert derive_settings(hub_recipe(), None).recipe.lora.experts is None


def test_a_small_batch_does_not_rule_out_the_gpus_that_the_model_needs(tmp_path):
    settings = {"model": "meta-llama/Llama-2-70b-hf", "data": {"path": "owner/rows"}}
    planned = plan(tmp_path, [row("L40S", 8, count=8)], settings=settings, data=data_info(20))
    assert planned.job.recipe.batch_size < 8 and planned.options


def test_set_steps_bound_the_batch_and_the_gpus_asked_for_raise_it():
    def batch(*sets):
        return derive_settings(
            hub_recipe("meta-llama/Llama-2-7b-hf", "method=pretrain", *sets), data_info(10**7, 2048)
        ).recipe.batch_size

    assert (
        batch(),
        batch("train.steps=1000"),
        batch("train.steps=1000", "compute.gpus=H100:8", "compute.nodes=4"),
    ) == (256, 8, 32)


def test_a_run_stored_before_defaults_were_derived_keeps_the_former_ones():
    stored = {"name": "old", "model": "a/b", "method": "lora", "objective": "dpo", "lora": {"rank": 4, "dropout": 0.05}}
    stored |= {"data": {"path": "a/c", "seq_len": 2048, "pack": True}, "train": {"batch_size": 8}}
    record = json.dumps({"format": 1, "recipe": stored, "created_at": 0, "orch_version": "0.1.0"}).encode()
    spec = codec.decode(RunSpec, record, "spec.json")
    train, lora = spec.recipe.train, spec.recipe.lora
    assert (train.learning_rate, train.epochs, train.warmup_steps) == (2e-4 * (1 / 40), 1, None)
    assert (lora.alpha, lora.dropout, lora.experts, spec.derived) == (8, 0.05, False, None)
    assert codec.decode(RunSpec, codec.encode(spec), "spec.json") == spec


@pytest.mark.slow
def test_the_commands_show_each_derived_value_and_why(workspace):
    path = workspace.folder / "bare.yaml"
    path.write_text(json.dumps({"model": str(workspace.model), "data": {"path": str(workspace.write(rows(40)))}}))
    derived = orch_json("data", path)["derived"]
    keys = {
        "data.seq_len",
        "data.pack",
        "train.batch_size",
        "train.epochs",
        "train.warmup_steps",
        "train.learning_rate",
    }
    assert derived.keys() == keys | {"lora.alpha"} and all(setting["why"] for setting in derived.values())
    assert planner.plan(minimal_recipe(workspace, rows(40))).to_json()["derived"] == derived
    for command in ("data", "plan"):
        shown = " ".join(orch(command, path).stdout.split())
        assert all(key in shown and setting["why"] in shown for key, setting in derived.items())
