"""Tests that the table of architectures agrees with transformers, and with what happens when each one is trained."""

import json
import subprocess
import sys

import pytest

from orchestrator.launch.options import LaunchOptions
from orchestrator.launch.prepare import prepare_launch
from orchestrator.messages.errors import InputError
from orchestrator.recipe.load import load_recipe
from tests.conformance import table
from tests.planning.builders import plan, row

IN_CI = ("qwen3", "qwen3_5_moe", "gemma4/experts", "gpt_oss", "doge")
MAIN_FAMILIES = (
    *IN_CI,
    *("qwen3_moe", "qwen3_5", "qwen3_vl", "gemma3", "gemma4"),
    *("llama", "llama4", "mistral3", "deepseek_v3", "lfm2", "nemotron_h"),
)
ENTRIES = table.read()


def assert_matches_table(names):
    result = subprocess.run(
        [sys.executable, "-m", "tests.conformance", "--check", *names], cwd=table.ROOT, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr[-3000:]


@pytest.mark.slow
@pytest.mark.parametrize("names", [IN_CI, pytest.param(MAIN_FAMILIES[len(IN_CI) :], marks=pytest.mark.long)])
def test_the_main_families_plan_smoke_train_through_a_kill_and_export(names):
    assert [name for name in MAIN_FAMILIES if not table.passes(ENTRIES[name.partition("/")[0]])] == ["doge"]
    assert_matches_table(names)


@pytest.mark.long
@pytest.mark.parametrize("share", range(20))
def test_the_other_architectures_pass_or_fail_as_the_table_says(share):
    assert_matches_table(sorted(ENTRIES.keys() - set(MAIN_FAMILIES))[share::20])


@pytest.mark.slow
def test_the_table_has_what_the_pinned_transformers_has():
    from tests.conformance import facts

    stored = {
        kind: {k: v for k, v in entry.items() if k not in (*table.VERDICT_KEYS, "scale")}
        for kind, entry in ENTRIES.items()
    }
    assert stored == {kind: facts.facts(kind) for kind in facts.KINDS}, "Run: python -m tests.conformance"


def test_the_manual_shows_the_table_and_nine_decoders_in_ten_pass():
    assert table.PAGE.read_text() == table.page(ENTRIES)
    assert sum(map(table.passes, ENTRIES.values())) >= 0.9 * len(table.decoders(ENTRIES))


@pytest.mark.parametrize("kind", [kind for kind, entry in ENTRIES.items() if entry.keys() & {*table.VERDICT_KEYS}])
def test_an_architecture_that_does_not_pass_is_refused_before_renting(kind, tiny_recipe, tmp_path):
    (model := tmp_path / "model").mkdir()
    (model / "config.json").write_text(
        json.dumps({"model_type": kind, "is_decoder": True, "is_encoder_decoder": False})
    )
    methods = {"lora", "qlora", "full"} & set(ENTRIES[kind].get("fails", ["lora"]))
    for sets in ([f"model={model}", f"method={method}"] for method in methods):
        with pytest.raises(InputError, match="cannot be trained"):
            plan(tmp_path, [row("L40S", 1)], *sets)
        with pytest.raises(InputError, match="cannot be trained"):
            prepare_launch(load_recipe(tiny_recipe, sets), LaunchOptions(provider="local"))
