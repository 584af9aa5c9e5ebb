"""Derive the batch size, epochs, warm-up, learning rate and LoRA settings. docs/training.md explains the rules."""

import math
from collections.abc import Iterable
from fractions import Fraction
from typing import NamedTuple

from orchestrator.defaults import sequences
from orchestrator.defaults.model import ModelFacts, model_facts
from orchestrator.defaults.sequences import USUAL_SEQ_LEN
from orchestrator.messages.units import count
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
_MOST_SAMPLES = 256  # A derived batch of prompts gets at most this many answers, which one GPU can sample at once.
_MIN_STEPS, _MAX_EPOCHS = 30, 10
# Up to this many passes over text are nearly as good as new text (Muennighoff et al., arXiv 2305.16264).
_USEFUL_PRETRAINING_EPOCHS = 4
_WARMUP_SHARE, _MAX_WARMUP_STEPS = Fraction(1, 20), 2000
_EVALUATIONS, _EVALUATIONS_PER_PATIENCE = 10, 4
# The default learning rates suit the first hidden size. A model narrower than the second counts as that wide.
_USUAL_WIDTH, _MIN_WIDTH = 4096, 384


class FilledRecipe(NamedTuple):
    recipe: Recipe  # This recipe has a value for every key that can be derived.
    derived: tuple[DerivedSetting, ...]  # These are the values that were filled in.


def derive_settings(
    recipe: Recipe, data: DataInfo | None, full_run: Train | None = None, affordable_tokens: float = math.inf
) -> FilledRecipe:
    """Fills in the settings that the recipe leaves unset, and never changes one that is set.

    A sweep's short trial passes the `train` section of the full run as `full_run`, so as to get that run's batch size.
    Under `train.steps: auto`, `affordable_tokens` is what the limits are expected to allow.
    """
    if recipe.command or recipe.data is None:
        return FilledRecipe(recipe, ())
    facts, derived = model_facts(recipe), list[DerivedSetting]()
    objective = recipe.training.objective

    def fill(key: str, value: float, why: str) -> None:
        nonlocal recipe
        section, name = key.split(".")
        if getattr(getattr(recipe, section), name) is None:
            recipe = recipe.changed(section, **{name: value})
            derived.append(DerivedSetting(key=key, value=value, why=why))

    for setting in data.derived if data else ():
        fill(setting.key, setting.value, setting.why)
    usual_len = min(USUAL_SEQ_LEN, max(2, facts.positions - recipe.new_tokens) if facts.positions else USUAL_SEQ_LEN)
    fill("data.seq_len", data.seq_len // objective.sides if data else usual_len, "a usual length")
    fill("data.pack", objective.packs, "usual for much data")
    fill("train.batch_size", *_batch_size(recipe, data, full_run or recipe.train, affordable_tokens))
    if not has_fixed_length(recipe):
        fill("train.epochs", *_epochs(recipe, data))
    if data or has_fixed_length(recipe) or affordable_tokens < math.inf:
        most_steps = total_steps(recipe, data) if data or has_fixed_length(recipe) else math.inf
        steps = math.ceil(min(most_steps, max(1.0, affordable_tokens / tokens_per_step(recipe, data))))
        if recipe.train.warmup_ratio is None:
            fill("train.warmup_steps", *_warmup_steps(recipe.train, steps))
        if data and data.eval_sequences and (interval := _eval_every_steps(recipe, data, steps)):
            fill("train.eval_every_steps", *interval)
    fill("train.learning_rate", *_learning_rate(recipe, facts))
    if recipe.training.adapter:
        fill("lora.alpha", recipe.lora.alpha_or_default, "one rate then suits every rank")
    if _adapts_experts_by_default(recipe, facts):
        fill("lora.experts", True, "the experts hold most of the weights")
    if objective.rows == "labelled" and data:
        share = data.undesirable_share
        ratio, why = (share / (1 - share) if 0 < share < 1 else 1.0), f"{share:.0%} of the rows are labelled false"
        fill("kto.desirable_weight", float(f"{max(1.0, ratio):.2g}"), why)
        fill("kto.undesirable_weight", float(f"{max(1.0, 1 / ratio):.2g}"), why)
    return FilledRecipe(recipe, tuple(derived))


def _adapts_experts_by_default(recipe: Recipe, facts: ModelFacts) -> bool:
    lora = recipe.lora
    is_plain_adapter = recipe.training.adapter and not (lora.targets or lora.dropout or lora.use_dora)
    return is_plain_adapter and facts.has_adaptable_experts


def with_adapters_as_begun(stored: Recipe) -> Recipe:
    """Returns a stored run's recipe so that deriving its settings again adds no adapters on experts that it lacks."""
    is_unset = stored.lora.experts is None and stored.training.adapter
    would_add = is_unset and _adapts_experts_by_default(stored, model_facts(stored))
    return stored.changed("lora", experts=False) if would_add else stored


def without_derived_settings(recipe: Recipe, derived: Iterable[DerivedSetting]) -> Recipe:
    """Returns the recipe as the user wrote it."""
    for setting in derived:
        section, name = setting.key.split(".")
        recipe = recipe.changed(section, **{name: None})
    return recipe


def derive_for_length(filled: FilledRecipe, data: DataInfo | None, affordable_tokens: float) -> FilledRecipe:
    """Derives the `train` settings again, once it is known how many tokens the limits of `steps: auto` allow."""
    outdated = [setting for setting in filled.derived if setting.key.startswith("train.")]
    recipe, derived = derive_settings(without_derived_settings(filled.recipe, outdated), data, None, affordable_tokens)
    order = {setting.key: position for position, setting in enumerate(filled.derived)}
    settings = (*(setting for setting in filled.derived if setting not in outdated), *derived)
    return FilledRecipe(recipe, tuple(sorted(settings, key=lambda setting: order.get(setting.key, len(order)))))


def has_fixed_length(recipe: Recipe) -> bool:
    """Returns whether the recipe gives a number of steps or tokens, so that its length does not rest on the data's."""
    return bool(recipe.train.fixed_steps or recipe.train.tokens)


def tokens_per_step(recipe: Recipe, data: DataInfo | None) -> float:
    """Returns the mean number of tokens in a batch. Sampled answers count as full, and so does all without `data`."""
    mean = data.tokens / data.sequences + recipe.new_tokens if data and data.tokens else recipe.sequence_tokens
    return recipe.batch_size * recipe.samples * mean


def steps_to_evaluate(recipe: Recipe, sequences: float) -> float:
    """Returns how many steps take as long as evaluating these sequences.

    A forward pass is about a third of a step. Sampling is most of one, however few answers it has to give.
    """
    batches = sequences / (recipe.batch_size * recipe.samples)
    return math.ceil(batches) if recipe.training.objective.samples_answers else batches / 3


def total_steps(recipe: Recipe, data: DataInfo | None) -> int:
    """Returns the steps of a recipe that has its derived settings. Under `steps: auto`, these are the most it may take.

    `data` may be None only if the recipe has a fixed length.
    """
    if recipe.train.fixed_steps:
        return recipe.train.fixed_steps
    if recipe.train.tokens:
        return math.ceil(recipe.train.tokens / tokens_per_step(recipe, data))
    assert data
    epochs = Fraction(str(recipe.train.epochs or 1))  # As a float, 1.1 epochs of 10 steps would round up to 12.
    return math.ceil(epochs * data.sequences / recipe.batch_size)


def _batch_size(recipe: Recipe, data: DataInfo | None, full_run: Train, affordable_tokens: float) -> tuple[int, str]:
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
    if not (objective := recipe.training.objective).packs:
        # Every GPU has work even in a small batch, since the samples of a prompt are shared out.
        size = max(
            objective.least_batch, _gpus_asked(recipe) / recipe.samples, min(size, _MOST_SAMPLES / recipe.samples)
        )
        return min(sequences.round_batch_size(size), max(2, math.floor(all_sequences))), why
    tokens = min(full_run.tokens or math.inf, affordable_tokens)
    steps = full_run.fixed_steps or math.sqrt(tokens / _BATCH_TOKENS_PER_RUN_STEP)
    if steps < math.inf and data.tokens:
        length = f"{steps:,} steps" if full_run.fixed_steps else f"{count(tokens)} tokens"
        size_for_steps = max(USUAL_BATCH_SIZE, _BATCH_TOKENS_PER_RUN_STEP * steps * data.sequences / data.tokens)
        size, why = (size_for_steps, f"suits {length}") if size_for_steps < size else (size, why)
    if sequences.round_batch_size(size) < (gpus := _gpus_asked(recipe)) <= all_sequences / _MIN_STEPS:
        return gpus, "one sequence for each GPU"
    # With an odd number of sequences, a batch of two could hold one sequence twice: at the end of an epoch, and at the
    # start of the next.
    return 3 if sequences.round_batch_size(size) == 2 and data.sequences % 2 else sequences.round_batch_size(size), why


def _gpus_asked(recipe: Recipe) -> int:
    """Returns the fewest GPUs that the recipe's `compute` section asks for."""
    return (recipe.compute.nodes or 1) * min((parse_gpu(gpu)[1] or 1 for gpu in recipe.compute.gpus), default=1)


def _epochs(recipe: Recipe, data: DataInfo | None) -> tuple[float, str]:
    if recipe.train.has_auto_steps and recipe.training.from_scratch:
        return _USEFUL_PRETRAINING_EPOCHS, "further passes over text teach little"
    if data is None:
        return 1, "usual for much data"
    examples = (data.examples or data.sequences) / data.sampled_share
    repeats = recipe.training.objective.imitates and not recipe.training.from_scratch
    epochs = _SMALL_DATA_EPOCHS if repeats and examples <= _REPEAT_UP_TO_EXAMPLES else 1
    min_steps = max(_MIN_STEPS, 2 * (recipe.train.warmup_steps or 0))
    needed = math.ceil(min_steps * recipe.batch_size * data.sampled_share / data.sequences)
    if needed > epochs:
        why = f"for at least {min_steps:,} steps" if needed <= _MAX_EPOCHS else "more would only learn it by heart"
        return min(needed, _MAX_EPOCHS), why
    return epochs, f"suits {examples:,.0f} examples"


def _warmup_steps(train: Train, steps: int) -> tuple[int, str]:
    if _WARMUP_SHARE * steps > _MAX_WARMUP_STEPS:
        return _MAX_WARMUP_STEPS, "enough for any run"
    length = "expected steps" if train.has_auto_steps else "steps"
    return math.ceil(_WARMUP_SHARE * steps), f"{float(_WARMUP_SHARE):.0%} of the {length}"


def _eval_every_steps(recipe: Recipe, data: DataInfo, steps: int) -> tuple[int, str] | None:
    """Returns the interval between evaluations and its reason, or None if one at the end is enough.

    Each evaluation may cost a save, and the loss seldom gets worse during a single epoch. `steps` is the
    expected length.
    """
    train, epoch_steps = recipe.train, data.sequences / recipe.batch_size
    if train.evals_per_epoch:
        return math.ceil(epoch_steps / train.evals_per_epoch), f"{train.evals_per_epoch:g} in each epoch"
    if train.early_stop:
        evaluations = max(_EVALUATIONS, _EVALUATIONS_PER_PATIENCE * min(train.early_stop, _EVALUATIONS))
        return math.ceil(steps / evaluations), "often enough to stop early"
    if total_steps(recipe, data) > math.ceil(epoch_steps):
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
