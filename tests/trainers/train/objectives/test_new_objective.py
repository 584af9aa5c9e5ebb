"""Tests that a new objective needs only its own module, for which this one stands in, and a row in the table."""

import pytest

from orchestrator.recipe.rules import cross_check
from orchestrator.recipe.schema import Recipe
from orchestrator.recipe.training import OBJECTIVES, Objective
from tests.trainers.train.builders import TinyTrainer, base_in, recipe_for, uneven_batch
from trainers.train.batches import unpack
from trainers.train.objectives.base import TrainingObjective, create_objective
from trainers.train.step import evaluate


class SquaredLoss(TrainingObjective):
    """The loss is the sum of the tokens' squared cross-entropy, as the mean over the examples."""

    examples_seen = 0

    def count(self, batch):
        return sum(len(unpack(sequence)) for sequence in batch)

    def loss_function(self, examples):
        self.examples_seen += len(examples)
        return lambda token_losses: token_losses.square().sum()

    def take_metrics(self, hardware):
        seen, self.examples_seen = self.examples_seen, 0
        return {"examples": seen}


@pytest.fixture
def toy_recipe(monkeypatch):
    toy = Objective("toy", f"{__name__}:SquaredLoss", "squares the loss", recipe_keys=("dpo.beta",), rate_factor=0.5)
    monkeypatch.setitem(OBJECTIVES, toy.name, toy)
    # The schema read its choices from the table on import, before this row was there.
    return recipe_for("full").model_copy(update={"objective": toy.name})


def test_an_objective_that_is_only_in_the_table_trains(tiny_model, toy_recipe):
    toy, batch = TinyTrainer(base_in(tiny_model), toy_recipe), uneven_batch()[2:4]
    before = evaluate(toy.learner, [batch], toy.objective).mean
    losses = [toy.step(batch, step, 1e-3)[0] for step in (1, 2, 3)]

    assert before == pytest.approx(losses[0]) and losses[0] > losses[1] > losses[2]
    assert losses[0] > 10 * TinyTrainer(base_in(tiny_model), recipe_for("full")).accumulate(batch)
    assert toy.objective.take_metrics(toy.hardware) == {"examples": 4 * 4}  # One evaluation and three steps see 4 each.


def test_the_recipes_traits_and_rules_follow_the_table(toy_recipe):
    assert toy_recipe.training.learning_rate == recipe_for("full").training.learning_rate / 2
    settings = {"model": "org/base", "data": {"path": "none"}, "dpo": {"beta": 0.2}}
    assert not list(cross_check(settings | {"objective": "toy"}))
    assert list(cross_check(settings)) == [
        (("dpo", "beta"), "dpo.beta applies only with `objective: dpo` or `objective: toy`.")
    ]


@pytest.mark.parametrize("name", OBJECTIVES)
def test_every_row_of_the_table_is_a_choice_and_has_a_class(name):
    choices = Recipe.model_json_schema()["properties"]["objective"]
    assert name in choices["enum"] and f"`{name}` " in choices["description"]
    assert isinstance(create_objective(Recipe(name="test", objective=name)), TrainingObjective)
