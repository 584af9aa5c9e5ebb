"""Tests what each recipe key affects, and how recipes are compared by key."""

import pytest

from orchestrator.planning.history.measurements import _folder
from orchestrator.recipe.keys import SETTINGS, affects, differences, values_affecting
from orchestrator.recipe.schema import Recipe
from orchestrator.recipe.tags import DATA, SPEED, WEIGHTS, Affects
from orchestrator.runs.records.migrations import with_former_defaults


@pytest.mark.parametrize("key", SETTINGS)
def test_every_key_says_what_it_affects(key):
    assert len([tag for tag in SETTINGS[key].metadata if isinstance(tag, Affects)]) == 1


def test_exactly_the_expected_keys_affect_the_weights_or_the_data():
    fixed = {key for key in SETTINGS if affects(key) & (WEIGHTS | DATA)}
    sections = {key for key in SETTINGS if key.startswith(("data.", "lora.", "dpo.", "kto.", "distill.", "start."))}
    others = {"name", "model", "revision", "tokenizer", "method", "train.batch_size", "train.seed", "train.optimizer"}
    others |= {"objective", "extend_context", "grpo.samples", "train.freeze_vision_tower"}
    assert fixed == others | sections - {"distill.max_new_tokens"}


def test_values_and_differences_go_by_dotted_key():
    old = Recipe(name="a", data={"path": "x", "seq_len": 2048, "pack": True})
    assert values_affecting(old, SPEED)["data"] == {"path": "x", "seq_len": 2048, "subset": None, "pack": True}
    assert differences(old, old.changed("train", steps=5)) == {"train.steps": "train.steps from unset to 5"}


def test_speeds_are_still_found_where_the_first_release_stored_them():
    trained = Recipe(name="a", model="owner/model", method="lora", data={"path": "owner/rows"})
    assert _folder(with_former_defaults(trained)) == "_measurements/3cd9b576ca13aec7/"
    assert _folder(Recipe(name="a", command="true", env={"A": "1"})) == "_measurements/672328060cc39a91/"
