"""Derive the batch, the epochs, the warm-up, the rate and the adapter's settings. docs/training.md has the rules."""

import math
from collections.abc import Iterable
from fractions import Fraction
from typing import NamedTuple

from orchestrator.defaults import batch
from orchestrator.defaults.model import ModelFacts, facts_of
from orchestrator.defaults.sequences import USUAL_TOKENS
from orchestrator.recipe.schema import USUAL_ALPHA, Recipe, Train
from orchestrator.recipe.values import parse_gpu
from orchestrator.runs.records.training_inputs import DataInfo, Derived

USUAL_BATCH = 8  # Also the GPUs of a usual node.

_TOKENS_PER_STEP_AND_STEP = 16  # Solves `batch.examples_per_step` for a run that reads only what its steps reach.
# A repeat helps while the rate is low. A whole second epoch already overfits answers that are hard to predict.
_EPOCHS, _REPEAT_UP_TO_EXAMPLES = 1.5, 30_000
_LEAST_STEPS, _MOST_EPOCHS = 30, 10
_WARMUP_SHARE, _MOST_WARMUP_STEPS = Fraction(1, 20), 2000
_EVALUATIONS, _EVALUATIONS_PER_PATIENCE = 10, 4
_USUAL_WIDTH, _LEAST_WIDTH = 4096, 384


class Settled(NamedTuple):
    recipe: Recipe  # With a value for every key that can be derived.
    derived: tuple[Derived, ...]


def settle(recipe: Recipe, data: DataInfo | None, whole: Train | None = None) -> Settled:
    """Never changes a value that is set. A trial gives the settings of the `whole` run, to get that run's batch."""
    if recipe.command or recipe.data is None:
        return Settled(recipe, ())
    facts, derived = facts_of(recipe), list[Derived]()

    def fill(key: str, value: float, why: str) -> None:
        nonlocal recipe
        section, name = key.split(".")
        if getattr(getattr(recipe, section), name) is None:
            recipe = recipe.changed(section, **{name: value})
            derived.append(Derived(key=key, value=value, why=why))

    for each in data.derived if data else ():
        fill(each.key, each.value, each.why)
    usual_len = min(USUAL_TOKENS, facts.positions or USUAL_TOKENS)
    fill("data.seq_len", data.seq_len // recipe.training.objective.sides if data else usual_len, "a usual length")
    fill("data.pack", True, "usual for much data")
    fill("train.batch_size", *_batch_size(recipe, data, (whole or recipe.train).steps))
    if recipe.train.steps is None:
        fill("train.epochs", *_epochs(recipe, data))
    if recipe.train.warmup_ratio is None and (data or recipe.train.steps):
        steps = math.ceil(_WARMUP_SHARE * total_steps(recipe, data))
        why = f"{float(_WARMUP_SHARE):.0%} of the steps" if steps <= _MOST_WARMUP_STEPS else "enough for any run"
        fill("train.warmup_steps", min(steps, _MOST_WARMUP_STEPS), why)
    if data and data.eval_sequences and (every := _eval_every_steps(recipe, data)):
        fill("train.eval_every_steps", *every)
    fill("train.learning_rate", *_learning_rate(recipe, facts))
    if recipe.training.adapter:
        fill("lora.alpha", recipe.lora.alpha_or_usual, "one rate then suits every rank")
        lora = recipe.lora
        if facts.has_adaptable_experts and not (lora.targets or lora.dropout or lora.use_dora):
            fill("lora.experts", True, "the experts hold most of the weights")
    return Settled(recipe, tuple(derived))


def unsettled(recipe: Recipe, derived: Iterable[Derived]) -> Recipe:
    """Returns the recipe as the user wrote it."""
    for each in derived:
        section, name = each.key.split(".")
        recipe = recipe.changed(section, **{name: None})
    return recipe


def total_steps(recipe: Recipe, data: DataInfo | None) -> int:
    """Takes a settled recipe. Only one that sets its steps can do without the data."""
    if recipe.train.steps:
        return recipe.train.steps
    assert data
    epochs = Fraction(str(recipe.train.epochs or 1))  # As a float, 1.1 epochs of 10 steps would round up to 12.
    return math.ceil(epochs * data.sequences / recipe.batch_size)


def _batch_size(recipe: Recipe, data: DataInfo | None, steps: int | None) -> tuple[int, str]:
    if data is None:
        return USUAL_BATCH, "a usual batch"
    examples = data.examples or data.sequences
    whole_examples, whole_sequences = examples / data.sampled_share, data.sequences / data.sampled_share
    most = batch.MOST_FROM_SCRATCH if recipe.training.from_scratch else batch.MOST_FOR_TUNING
    size = min(most, batch.examples_per_step(whole_examples, data.tokens / data.sampled_share))
    size, why = size * data.sequences / examples, f"suits {whole_examples:,.0f} examples"
    if steps and data.tokens:
        reached = max(USUAL_BATCH, _TOKENS_PER_STEP_AND_STEP * steps * data.sequences / data.tokens)
        size, why = (reached, f"suits {steps:,} steps") if reached < size else (size, why)
    if batch.rounded(size) < (gpus := _gpus_asked(recipe)) <= whole_sequences / _LEAST_STEPS:
        return gpus, "one sequence for each GPU"
    # With an odd count, a batch of two could be one sequence that ends an epoch and begins the next.
    return 3 if batch.rounded(size) == 2 and data.sequences % 2 else batch.rounded(size), why


def _gpus_asked(recipe: Recipe) -> int:
    return (recipe.compute.nodes or 1) * min((parse_gpu(gpu)[1] or 1 for gpu in recipe.compute.gpus), default=1)


def _epochs(recipe: Recipe, data: DataInfo | None) -> tuple[float, str]:
    if data is None:
        return 1, "usual for much data"
    examples = (data.examples or data.sequences) / data.sampled_share
    repeats = not (recipe.training.from_scratch or recipe.training.objective.compares)
    epochs = _EPOCHS if repeats and examples <= _REPEAT_UP_TO_EXAMPLES else 1
    least_steps = max(_LEAST_STEPS, 2 * (recipe.train.warmup_steps or 0))
    needed = math.ceil(least_steps * recipe.batch_size * data.sampled_share / data.sequences)
    if needed > epochs:
        why = f"for at least {least_steps:,} steps" if needed <= _MOST_EPOCHS else "more would only learn it by heart"
        return min(needed, _MOST_EPOCHS), why
    return epochs, f"suits {examples:,.0f} examples"


def _eval_every_steps(recipe: Recipe, data: DataInfo) -> tuple[int, str] | None:
    """Returns None where the end will do. Each evaluation may cost a save, and a single pass seldom gets worse."""
    train, steps, epoch_steps = recipe.train, total_steps(recipe, data), data.sequences / recipe.batch_size
    if train.evals_per_epoch:
        return math.ceil(epoch_steps / train.evals_per_epoch), f"{train.evals_per_epoch:g} in each epoch"
    if train.early_stop:
        evaluations = max(_EVALUATIONS, _EVALUATIONS_PER_PATIENCE * min(train.early_stop, _EVALUATIONS))
        return math.ceil(steps / evaluations), "often enough to stop early"
    if steps > math.ceil(epoch_steps):
        return math.ceil(max(epoch_steps, steps / _EVALUATIONS)), "a later epoch may overfit"
    return None


def _learning_rate(recipe: Recipe, facts: ModelFacts) -> tuple[float, str]:
    training, lora = recipe.training, recipe.lora
    rate = training.learning_rate * math.sqrt(_USUAL_WIDTH / max(_LEAST_WIDTH, facts.width or _USUAL_WIDTH))
    why = f"suits {training.name}" + (f" at a width of {facts.width:,}" if facts.width else "")
    alpha = lora.alpha_or_usual * (math.sqrt(lora.rank) if lora.use_rslora else 1)
    if training.adapter and alpha != USUAL_ALPHA:
        rate, why = rate * math.sqrt(USUAL_ALPHA / alpha), f"{why}, and the adapters' scale"
    return float(f"{rate:.2g}"), why
