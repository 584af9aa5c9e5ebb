"""Derive the batch size, epochs, warm-up, learning rate and LoRA settings. docs/training.md explains the rules."""

import math
from collections.abc import Iterable
from fractions import Fraction
from typing import NamedTuple

from orchestrator.defaults import sequences
from orchestrator.defaults.model import ModelFacts, model_facts
from orchestrator.defaults.sequences import USUAL_SEQ_LEN
from orchestrator.recipe.schema import DEFAULT_ALPHA, Recipe, Train
from orchestrator.recipe.values import parse_gpu
from orchestrator.runs.records.training_inputs import DataInfo, DerivedSetting

USUAL_BATCH_SIZE = 8  # This is also the number of GPUs in a usual node.

# A run of N steps that reads only part of its data gets 16 * N tokens in each step. That solves `examples_per_step` for
# the data which those steps reach.
_BATCH_TOKENS_PER_RUN_STEP = 16
# Small data gets 1.5 epochs, since a repeat helps while the learning rate is low. A whole second epoch already overfits
# answers that are hard to predict.
_SMALL_DATA_EPOCHS, _REPEAT_UP_TO_EXAMPLES = 1.5, 30_000
_MIN_STEPS, _MAX_EPOCHS = 30, 10
_WARMUP_SHARE, _MAX_WARMUP_STEPS = Fraction(1, 20), 2000
_EVALUATIONS, _EVALUATIONS_PER_PATIENCE = 10, 4
# The default learning rates suit the first hidden size. A model narrower than the second counts as that wide.
_USUAL_WIDTH, _MIN_WIDTH = 4096, 384


class FilledRecipe(NamedTuple):
    recipe: Recipe  # This recipe has a value for every key that can be derived.
    derived: tuple[DerivedSetting, ...]  # These are the values that were filled in.


def derive_settings(recipe: Recipe, data: DataInfo | None, full_run: Train | None = None) -> FilledRecipe:
    """Fills in the settings that the recipe leaves unset, and never changes one that is set.

    A sweep's short trial passes the `train` section of the full run as `full_run`, so as to get that run's batch size.
    """
    if recipe.command or recipe.data is None:
        return FilledRecipe(recipe, ())
    facts, derived = model_facts(recipe), list[DerivedSetting]()

    def fill(key: str, value: float, why: str) -> None:
        nonlocal recipe
        section, name = key.split(".")
        if getattr(getattr(recipe, section), name) is None:
            recipe = recipe.changed(section, **{name: value})
            derived.append(DerivedSetting(key=key, value=value, why=why))

    for setting in data.derived if data else ():
        fill(setting.key, setting.value, setting.why)
    usual_len = min(USUAL_SEQ_LEN, facts.positions or USUAL_SEQ_LEN)
    fill("data.seq_len", data.seq_len // recipe.training.objective.sides if data else usual_len, "a usual length")
    fill("data.pack", True, "usual for much data")
    fill("train.batch_size", *_batch_size(recipe, data, (full_run or recipe.train).steps))
    if recipe.train.steps is None:
        fill("train.epochs", *_epochs(recipe, data))
    if recipe.train.warmup_ratio is None and (data or recipe.train.steps):
        steps = math.ceil(_WARMUP_SHARE * total_steps(recipe, data))
        why = f"{float(_WARMUP_SHARE):.0%} of the steps" if steps <= _MAX_WARMUP_STEPS else "enough for any run"
        fill("train.warmup_steps", min(steps, _MAX_WARMUP_STEPS), why)
    if data and data.eval_sequences and (interval := _eval_every_steps(recipe, data)):
        fill("train.eval_every_steps", *interval)
    fill("train.learning_rate", *_learning_rate(recipe, facts))
    if recipe.training.adapter:
        fill("lora.alpha", recipe.lora.alpha_or_default, "one rate then suits every rank")
        lora = recipe.lora
        if facts.has_adaptable_experts and not (lora.targets or lora.dropout or lora.use_dora):
            fill("lora.experts", True, "the experts hold most of the weights")
    return FilledRecipe(recipe, tuple(derived))


def without_derived_settings(recipe: Recipe, derived: Iterable[DerivedSetting]) -> Recipe:
    """Returns the recipe as the user wrote it."""
    for setting in derived:
        section, name = setting.key.split(".")
        recipe = recipe.changed(section, **{name: None})
    return recipe


def total_steps(recipe: Recipe, data: DataInfo | None) -> int:
    """Returns the steps of a recipe that has its derived settings. `data` may be None only if `train.steps` is set."""
    if recipe.train.steps:
        return recipe.train.steps
    assert data
    epochs = Fraction(str(recipe.train.epochs or 1))  # As a float, 1.1 epochs of 10 steps would round up to 12.
    return math.ceil(epochs * data.sequences / recipe.batch_size)


def _batch_size(recipe: Recipe, data: DataInfo | None, steps: int | None) -> tuple[int, str]:
    """Returns the batch size in sequences, and the reason for it."""
    if data is None:
        return USUAL_BATCH_SIZE, "a usual batch"
    examples = data.examples or data.sequences
    all_examples, all_sequences = examples / data.sampled_share, data.sequences / data.sampled_share
    max_examples = (
        sequences.MAX_EXAMPLES_FROM_SCRATCH if recipe.training.from_scratch else sequences.MAX_EXAMPLES_FOR_TUNING
    )
    size = min(max_examples, sequences.examples_per_step(all_examples, data.tokens / data.sampled_share))
    size, why = size * data.sequences / examples, f"suits {all_examples:,.0f} examples"
    if steps and data.tokens:
        size_for_steps = max(USUAL_BATCH_SIZE, _BATCH_TOKENS_PER_RUN_STEP * steps * data.sequences / data.tokens)
        size, why = (size_for_steps, f"suits {steps:,} steps") if size_for_steps < size else (size, why)
    if sequences.round_batch_size(size) < (gpus := _gpus_asked(recipe)) <= all_sequences / _MIN_STEPS:
        return gpus, "one sequence for each GPU"
    # With an odd number of sequences, a batch of two could hold one sequence twice: at the end of an epoch, and at the
    # start of the next.
    return 3 if sequences.round_batch_size(size) == 2 and data.sequences % 2 else sequences.round_batch_size(size), why


def _gpus_asked(recipe: Recipe) -> int:
    """Returns the fewest GPUs that the recipe's `compute` section asks for."""
    return (recipe.compute.nodes or 1) * min((parse_gpu(gpu)[1] or 1 for gpu in recipe.compute.gpus), default=1)


def _epochs(recipe: Recipe, data: DataInfo | None) -> tuple[float, str]:
    if data is None:
        return 1, "usual for much data"
    examples = (data.examples or data.sequences) / data.sampled_share
    repeats = not (recipe.training.from_scratch or recipe.training.objective.compares)
    epochs = _SMALL_DATA_EPOCHS if repeats and examples <= _REPEAT_UP_TO_EXAMPLES else 1
    min_steps = max(_MIN_STEPS, 2 * (recipe.train.warmup_steps or 0))
    needed = math.ceil(min_steps * recipe.batch_size * data.sampled_share / data.sequences)
    if needed > epochs:
        why = f"for at least {min_steps:,} steps" if needed <= _MAX_EPOCHS else "more would only learn it by heart"
        return min(needed, _MAX_EPOCHS), why
    return epochs, f"suits {examples:,.0f} examples"


def _eval_every_steps(recipe: Recipe, data: DataInfo) -> tuple[int, str] | None:
    """Returns the interval between evaluations and its reason, or None if one at the end is enough.

    Each evaluation may cost a save, and the loss seldom gets worse during a single epoch.
    """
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
    rate = training.learning_rate * math.sqrt(_USUAL_WIDTH / max(_MIN_WIDTH, facts.width or _USUAL_WIDTH))
    why = f"suits {training.name}" + (f" at a width of {facts.width:,}" if facts.width else "")
    alpha = lora.alpha_or_default * (math.sqrt(lora.rank) if lora.use_rslora else 1)
    if training.adapter and alpha != DEFAULT_ALPHA:
        rate, why = rate * math.sqrt(DEFAULT_ALPHA / alpha), f"{why}, and the adapters' scale"
    return float(f"{rate:.2g}"), why
