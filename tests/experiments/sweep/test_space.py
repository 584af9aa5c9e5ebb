"""How a recipe's `sweep` section becomes trials."""

import json

import pytest

from orchestrator.experiments.sweep import space
from orchestrator.experiments.sweep.results import is_losing
from orchestrator.messages.errors import InputError
from orchestrator.recipe.load import load_recipe, override
from orchestrator.recipe.schema import Recipe
from tests.support import orch


def with_sweep(path, parameters, *sets):
    return load_recipe(path, [f"sweep.parameters={parameters}", *sets])


def test_a_grid_has_every_combination_once(tiny_recipe):
    recipe = with_sweep(tiny_recipe, "{lora.rank: [4, 8, 4], lora.targets: [[q_proj, v_proj], null]}")
    assert Recipe.model_validate_json(recipe.model_dump_json()) == recipe
    trials = [override(recipe, space.as_sets(values)).lora for values in space.draw(space.section_of(recipe), 0)]
    both = ("q_proj", "v_proj")
    assert [(lora.rank, lora.targets) for lora in trials] == [(4, both), (4, ()), (8, both), (8, ())]


def test_random_draws_are_seeded_distinct_in_range_and_of_the_keys_type(tiny_recipe):
    ranges = "{train.learning_rate: {min: 1e-5, max: 1e-1, log: true}, lora.rank: {min: 1, max: 3},"
    section = with_sweep(tiny_recipe, ranges + " train.weight_decay: {min: 0, max: 1}}", "sweep.trials=200").sweep
    drawn = list(space.draw(section, 0))
    assert drawn == list(space.draw(section, 0)) != list(space.draw(section, 1))
    assert len({tuple(values.values()) for values in drawn}) == 200
    rates = sorted(float(values["train.learning_rate"]) for values in drawn)
    assert 1e-5 <= rates[0] < 3e-4 < rates[100] < 3e-3 < rates[-1] <= 1e-1
    assert {values["lora.rank"] for values in drawn} == {"1", "2", "3"}
    assert len({values["train.weight_decay"] for values in drawn}) > 100


def test_a_trial_is_short_on_a_sample_and_under_the_12_hour_rule(tiny_recipe):
    long = ["train.steps=5000", "train.warmup_steps=500", "compute.market=on-demand", "limits.deadline=9h"]
    recipe = with_sweep(tiny_recipe, "{lora.rank: [4]}", *long)
    trial = override(recipe.without_limits(), space.trial_sets(recipe, recipe.sweep))
    assert (trial.train.steps, trial.train.warmup_steps, trial.train.eval_every_steps) == (100, 10, 25)
    assert (trial.data.sample_rows, trial.data.eval_fraction) == (10_000, 0.05)
    assert (trial.compute.market, trial.limits.deadline, trial.sweep) == ("auto", None, None)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ("{learning_rate: [1]}", "Did you mean train.learning_rate"),
        ("{limits.budget_usd: [1]}", "cannot be swept"),
        ("{lora.rank: {min: 1, max: 8}}", "set sweep.trials"),
        ("{lora.rank: {min: 8, max: 1}}", "must have min below max"),
        ("{lora.rank: []}", "must be a list of values"),
        ("{train: {steps: [1, 2]}}", "must be a list of values"),
    ],
)
def test_a_mistake_in_the_parameters_is_explained(tiny_recipe, parameters, message):
    with pytest.raises(InputError, match=message):
        space.section_of(with_sweep(tiny_recipe, parameters))


def test_a_bad_value_in_the_last_trial_is_found_before_anything_is_stored(tiny_recipe):
    stderr = orch(
        "sweep", tiny_recipe, "--provider", "local", "--set", "sweep.parameters.lora.rank=4,big", code=2
    ).stderr
    assert "lora.rank=big" in stderr and "must be a whole number" in stderr
    assert not list(tiny_recipe.parent.glob("store/**/*.json"))


def test_a_huge_grid_is_refused_with_its_count_and_cost(tiny_recipe, tmp_path):
    grid = json.dumps({key: [*range(1, 101)] for key in ("train.seed", "lora.rank", "lora.alpha", "train.steps")})
    result = orch("sweep", tiny_recipe, "--set", f"sweep.parameters={grid}", env={"HOME": str(tmp_path)}, code=2)
    assert "100,000,000 trials, which would cost about $" in result.stderr and "The limit is 200" in result.stderr


def test_only_a_clear_loser_is_stopped():
    peers = [{5: 2.0, 10: 1.0}, {5: 2.02}, {5: 3.0}]
    assert is_losing({5: 2.5}, peers)
    assert not is_losing({5: 2.05}, peers)  # This trial is behind the median, but close to the best.
    assert not is_losing({5: 2.5}, [{5: 2.0}, {5: 3.0}, {5: 3.0}])
    assert not is_losing({5: 2.5, 10: 2.4}, peers)  # Only one other trial has come this far.
    assert not is_losing({}, peers)
