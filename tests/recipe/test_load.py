"""Tests how recipes are loaded and overridden, and how their mistakes are reported."""

import codecs
import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.data.formats import _FORMATS
from orchestrator.messages.errors import InputError
from orchestrator.recipe.keys import all_keys
from orchestrator.recipe.load import dump_recipe, load_recipe, override
from orchestrator.recipe.values import deadline_time

CLEAN = """\
name: run
model: org/model
data:
  path: rows.jsonl  # Näin se käy
train:
  learning_rate: 2e-4
compute:
  regions: [NO, SE]
"""


@pytest.fixture
def load(tmp_path):
    """Returns a function that writes a recipe file and loads it with `--set` values."""

    def load(content=CLEAN, *sets):
        path = tmp_path / "recipe.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_recipe(path, sets)

    return load


def error_message(load, *args):
    with pytest.raises(InputError) as caught:
        load(*args)
    return str(caught.value)


def test_values_mean_what_was_typed(load):
    recipe = load(
        CLEAN + "revision: 0123e4\nenv: {DEBUG: on, MASK: 010}\nlimits: {budget_usd: $20}\n", "train.steps=1e4"
    )
    assert recipe.train.learning_rate == 0.0002
    assert recipe.compute.regions == ("NO", "SE")
    assert (recipe.revision, recipe.env) == ("0123e4", {"DEBUG": "on", "MASK": "010"})
    assert (recipe.limits.budget_usd, recipe.train.steps, recipe.method) == (20, 10_000, "lora")


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        f"---\n{CLEAN}lora:\n...\n".encode(),
        CLEAN.replace("  ", "\N{NO-BREAK SPACE}" * 2).encode(),
    ],
)
def test_a_recipe_loads_the_same_however_it_was_saved(load, saved):
    assert load(saved) == load()


def test_every_mistake_is_in_one_report_with_its_line(load):
    text = "model: a/b\nmethod: lorra\ntrain:\n  learning_rat: 1\n  steps: ten\n  epochs: 1\nlr: 1\nmodel: c/d\n"
    lines = [line.rpartition("recipe.yaml")[2] for line in error_message(load, text, "lora.rank=0").splitlines()]
    assert lines == [
        "--set: lora.rank must be greater than 0, not '0'.",
        ":1: data.path is missing. Give a file, a folder, an s3:// address or a hub id.",
        ":2: method must be 'lora', 'qlora', 'full' or 'pretrain', not 'lorra'. Did you mean lora?",
        ":4: train.learning_rat is not a setting. Did you mean learning_rate?",
        ":5: train.steps must be a whole number; or must be 'auto', not 'ten'.",
        ":6: train.steps and train.epochs exclude each other. Keep one.",
        ":7: lr is not a setting. Did you mean train.learning_rate?",
        ":8: model is a duplicate: line 1 sets it too. Keep one.",
    ]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("train:\n\tsteps: 1\n", ":2: not valid YAML.*Use spaces"),
        (CLEAN + 'workdir: "C:\\users"\n', "single quotes"),
        (CLEAN + "---\nname: b\n", "one document"),
        ("", "a recipe is a mapping"),
        (CLEAN.encode("latin-1"), ":4: this line is not UTF-8"),
        (CLEAN + "limits: {deadline: 36}", "a duration with a unit"),
        (CLEAN + "limits: {budget_usd: .inf}", "must be a number"),
        (CLEAN + "limits: {budget_usd: nan}", "finite"),
        (CLEAN.replace("name: run", "name: ../up"), ":1: name must be up to 80 letters"),
        (CLEAN + "command: ls\nmethod: full", "exclude each other"),
        (CLEAN.replace("regions: [NO, SE]", "market: deadline"), "needs limits.deadline"),
        (CLEAN + "x: " + "[" * 100_000, "nested more than"),
        (CLEAN + "#" * 300_000, "256.0 kB at most"),
        ("a: &a [*a]", "aliases expanded"),
        (
            "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1},' * 9}]\n" for n in range(1, 15)),
            "aliases expanded",
        ),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_bad_files_get_a_message(load, text, expected):
    with pytest.raises(InputError, match=expected):
        load(text)


def test_a_secret_typed_in_place_of_its_name_is_not_echoed(load):
    assert "hunter2" not in error_message(load, CLEAN + "secrets: [HF_TOKEN=hunter2]")


def test_paths_are_relative_to_the_recipe_but_those_in_set_to_the_current_folder(load, tmp_path, monkeypatch):
    (tmp_path / "here" / "org" / "local").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "here")
    assert (load().model, load().data.path) == ("org/model", str(tmp_path / "rows.jsonl"))
    assert load(CLEAN, "model=org/local").model == str(tmp_path / "here" / "org" / "local")
    assert load(CLEAN, "data.path=s3://bucket/rows").data.path == "s3://bucket/rows"


def test_set_overrides_values_and_the_result_survives_a_dump(load):
    recipe = load(CLEAN, "train.epochs=2", "train.steps=5", "compute.gpus=L40S,A100-80GB:2", "compute.regions=null")
    assert (recipe.train.steps, recipe.train.epochs) == (5, None)
    assert (recipe.compute.gpus, recipe.compute.regions) == (("L40S", "A100-80GB:2"), ())
    assert override(recipe, ["lora.targets=[q_proj, v_proj]"]).lora.targets == ("q_proj", "v_proj")
    assert override(recipe, []) == recipe == load(dump_recipe(recipe))
    assert "write key.path=value" in error_message(load, CLEAN, "train.steps")


def test_a_deadline_is_a_duration_or_a_time():
    assert deadline_time("1d 12h", 100) == deadline_time("36 hours", 100) == 100 + 36 * 3600
    assert deadline_time("2027-03-01T09:00Z", 0) == 1_803_891_600


def test_no_setting_gives_a_traceback(load):
    recipe, values = (
        load(),
        st.sampled_from(["", "0", "-1", "1e99", "[]", "{a: b}", "[[1]]", "no", "\0", "[", "9" * 5000]),
    )

    @given(st.lists(st.tuples(st.sampled_from(list(all_keys())), values | st.text(max_size=8)), max_size=4))
    def check(settings):
        with contextlib.suppress(InputError):
            changed = override(recipe, [f"{key}={value}" for key, value in settings])
            assert type(changed).model_validate_json(changed.model_dump_json()) == changed

    check()


@pytest.mark.parametrize("extension", _FORMATS)
def test_a_missing_file_of_any_data_format_is_not_taken_for_a_hub_id(tmp_path, extension):
    (tmp_path / "job.yaml").write_text(f"model: owner/model\ndata: {{path: rows/train.{extension}}}\n")
    assert load_recipe(tmp_path / "job.yaml").data.path == str(tmp_path / f"rows/train.{extension}")
