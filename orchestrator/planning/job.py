"""Turns a recipe into the facts that planning needs: the model's dimensions and the amount of work."""

import math
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from orchestrator.defaults.training import (
    USUAL_BATCH_SIZE,
    derive_settings,
    has_fixed_length,
    steps_to_evaluate,
    tokens_per_step,
    total_steps,
)
from orchestrator.files.bucket import in_bucket
from orchestrator.messages.errors import InputError, OrchError, no_such_data
from orchestrator.models.architecture import Architecture
from orchestrator.models.builtin import builtin_config
from orchestrator.models.config import read_config
from orchestrator.models.context import check_within_context, context_of
from orchestrator.models.images import reads_images
from orchestrator.models.sizing import measure_architecture, read_architecture
from orchestrator.models.support import check_trainable
from orchestrator.models.weights import WeightFiles
from orchestrator.planning.model_setup import basic_setup, decide_setup
from orchestrator.planning.performance.evaluation import count_prompts
from orchestrator.planning.performance.workload import ImageWork, SamplingWork, Workload
from orchestrator.recipe.schema import Recipe
from orchestrator.runs.records.training_inputs import DEFAULT_SETUP, DataInfo, DerivedSetting, ModelSetup

_MAX_HOURS, _MAX_STEPS = 100_000, 10**9
_BYTES_PER_TOKEN = 4  # This holds for English text, and also for a token in the prepared shards.
# Data of unknown size is ranked as if an epoch had this many tokens. No total cost is shown for it.
_NOMINAL_TOKENS = 20_000_000


@dataclass(frozen=True)
class JobProfile:
    """What the planner knows about a job, whatever machine it runs on."""

    recipe: Recipe
    work: Workload | None = None  # This is None for a `command`.
    steps: int = 0
    data: DataInfo | None = None
    model_upload_bytes: int = 0  # Each machine reads this much of the base model from the store.
    notes: tuple[str, ...] = ()
    # If the data's size is an estimate, the real size should lie between these multiples of it.
    data_spread: tuple[float, float] = (1.0, 1.0)
    has_known_size: bool = True  # If false, `steps` is a placeholder, and only the cost per token is known.
    evaluation_prompts: int = 0
    derived: tuple[DerivedSetting, ...] = ()  # `recipe` already holds the values of these derived settings.
    most_steps: int = 0  # Under `train.steps: auto` the run may take this many, and `steps` is what it is priced for.

    @property
    def upload_bytes(self) -> int:
        """What each machine reads from the store: any base model there, and the data of the job's steps."""
        tokens = min(self.data.tokens, round(self.steps * self.work.tokens_per_step)) if self.data and self.work else 0
        images = self.data.images.stored_bytes * tokens // self.data.tokens if self.data and self.data.images else 0
        return self.model_upload_bytes + _BYTES_PER_TOKEN * tokens + images

    @property
    def best_step_saves(self) -> int:
        """The number of saves that evaluations add, if each finds a lower loss than the one before."""
        every, saved_every = self.recipe.train.eval_every_steps, self.recipe.checkpoint.every_steps
        if not (every and self.data and self.data.eval_sequences):
            return 0
        return 0 if isinstance(saved_every, int) and every % saved_every == 0 else (self.steps - 1) // every

    @property
    def evaluation_steps(self) -> float:
        """The number of training steps that would take as long as the evaluations and any reference scores."""
        recipe, held_out = self.recipe, self.data.eval_sequences if self.data else 0
        evaluations = 1 + math.ceil(self.steps / (recipe.train.eval_every_steps or self.steps))
        trained, scored = self.steps * recipe.batch_size, 0
        if recipe.training.objective.has_reference:
            scored = held_out + min(trained, self.data.sequences if self.data else trained)
        if recipe.training.objective.rows == "labelled":
            # KTO scores each batch anew with its answers swapped: once for the reference, and again in training.
            scored = 2 * (held_out + trained) + trained + evaluations * held_out
        return evaluations * steps_to_evaluate(recipe, held_out) + steps_to_evaluate(recipe, scored)


def describe_job(
    recipe: Recipe, data: DataInfo | None, setup: ModelSetup | None = None, derived: Sequence[DerivedSetting] = ()
) -> JobProfile:
    """Returns the job's profile. A launch passes `setup`, having already checked the model and shown its notes."""
    if recipe.command or recipe.model is None or recipe.data is None:
        given = {"compute.gpus": recipe.compute.gpus, "compute.hours": recipe.compute.hours}
        if missing := [key for key, value in given.items() if not value]:
            raise InputError(
                f"orch cannot tell what a command needs. Set {' and '.join(missing)}, "
                "like `compute: {gpus: [L40S:1], hours: 3}`."
            )
        if (recipe.compute.hours or 0) > _MAX_HOURS:
            raise InputError(f"compute.hours may be {_MAX_HOURS:,} at most.")
        return JobProfile(recipe)
    config = builtin_config(recipe.model) or read_config(recipe.model, recipe.revision)
    if setup is None:
        check_trainable(recipe, config)
    model, teacher = _architecture(recipe), _architecture(recipe.teacher) if recipe.teacher else None
    # A plan can do without the data's files, but a launch cannot.
    paths = (Path(source.path) for source in recipe.data.sources)
    notes = [no_such_data(path) for path in paths if path.is_absolute() and not path.exists()]
    spread, has_steps = (1.0, 1.0), has_fixed_length(recipe)
    # A sequence may be longer than the context if it packs examples that are not, which only the data can show.
    longest = seq_len = recipe.data.seq_len or 0
    if data is None and (
        _depends_on_data(recipe)
        or reads_images(config)
        or seq_len + recipe.new_tokens > (context_of(config, recipe) or math.inf)
    ):
        from orchestrator.planning.data_amount import find_data_amount  # This module is slow to import.

        data, amount_spread, note, problem, counted_longest = find_data_amount(recipe)
        longest = counted_longest or seq_len
        spread, notes = (spread, notes) if has_steps else (amount_spread, [note] if note else notes)
        notes += [problem] if problem else []
        if data is None and reads_images(config):
            notes.append("The data cannot be read from here, so the plan counts no images.")
    if setup is None:
        check_within_context(config, recipe, longest, "An example may have")
    recipe, newly_derived = derive_settings(recipe, data)
    derived, has_known_size = (*derived, *newly_derived), has_steps or data is not None
    steps = total_steps(recipe, data) if has_known_size else _nominal_steps(recipe)
    if recipe.train.has_auto_steps and not has_known_size:  # The limits alone then give the length.
        steps, has_known_size = _MAX_STEPS, True
    if steps > _MAX_STEPS:
        raise InputError(f"train.{'tokens' if has_steps else 'epochs'} comes to over {_MAX_STEPS:,} steps. Lower it.")
    if has_steps and data is None and recipe.data and not recipe.data.pack:
        notes.append("Every example counts as data.seq_len long. With shorter ones the job ends sooner.")
    # An estimate has no fingerprint, and does not know which tokens occur.
    if setup is None and data and data.fingerprint:
        with suppress(OrchError):  # A plan needs neither the tokenizer nor the weights.
            setup, setup_notes = decide_setup(recipe, data)
            notes += setup_notes
    work = workload(recipe, model, data, setup or basic_setup(recipe, config), teacher)
    # A derived batch size must not rule out the number of GPUs that the model needs.
    if any(setting.key == "train.batch_size" for setting in derived):
        work = replace(work, ranks_always_allowed=USUAL_BATCH_SIZE)
    notes += work.caveats()
    upload_bytes = work.base_bytes * _is_stored(recipe) + work.teacher_bytes * _is_stored(recipe.teacher or recipe)
    prompts = count_prompts(recipe.eval)
    job = JobProfile(recipe, work, steps, data, upload_bytes, tuple(notes), spread, has_known_size, prompts, derived)
    return replace(job, most_steps=steps)


def _architecture(recipe: Recipe) -> Architecture:
    if builtin := builtin_config(location := str(recipe.model)):
        return read_architecture(builtin, location)
    return measure_architecture(read_config(location, recipe.revision), WeightFiles(location, recipe.revision))


def _is_stored(recipe: Recipe) -> bool:
    """Returns whether a machine reads the recipe's model from a bucket, and not from the hub."""
    return bool(os.path.isabs(location := str(recipe.model)) or in_bucket(location) or recipe.start.weights)


def workload(
    recipe: Recipe,
    model: Architecture,
    data: DataInfo | None,
    setup: ModelSetup = DEFAULT_SETUP,
    teacher: Architecture | None = None,
) -> Workload:
    """Returns the work of one step. Without prepared data, every sequence counts as full and every token as trained."""
    assert recipe.data
    mean_tokens = tokens_per_step(recipe, data) / (sequences := recipe.batch_size * recipe.samples)
    trained_share = data.trained_tokens / data.tokens if data and data.tokens else 1.0
    sampling = SamplingWork(recipe.new_tokens, recipe.samples, recipe.train.sampler == "vllm", teacher)
    images = None
    if data and data.images and data.images.patches and model.tower:
        # Both sides of a pair show the same images, which the tower reads once.
        sides, counts = recipe.training.objective.sides, data.images
        counts = counts.replace(most_patches_in_sequence=counts.most_patches_in_sequence // sides)
        images = ImageWork(model.tower, counts, 1 / (sides * data.sequences), recipe.trains_vision_tower)
    return Workload(
        images=images,
        model=replace(model, vocabulary=max(model.vocabulary, setup.vocabulary)),
        setup=setup,
        new_rows=len(setup.rows) + max(0, setup.vocabulary - model.vocabulary),
        training=recipe.training,
        seq_len=recipe.sequence_tokens,
        batch_size=sequences,
        lora_rank=recipe.lora.rank,
        lora_dropout=recipe.lora.dropout,
        lora_targets=recipe.lora.targets,
        lora_experts=bool(recipe.lora.experts),
        dora=recipe.lora.use_dora,
        adamw8bit=recipe.train.optimizer == "adamw8bit",
        compiled=recipe.train.compile,
        fused=recipe.wants_fused_kernels,
        sdpa=recipe.train.attention == "sdpa",
        deterministic=recipe.train.deterministic,
        headroom=recipe.compute.headroom,
        fill=min(1.0, mean_tokens / (data.seq_len + recipe.new_tokens if data and data.tokens else mean_tokens)),
        trained_share=recipe.new_tokens / mean_tokens if recipe.new_tokens else trained_share,
        sampling=sampling if recipe.new_tokens else None,
    )


def _depends_on_data(recipe: Recipe) -> bool:
    """Returns whether the plan needs the data's size. If only packing is unset, full sequences bound the cost."""
    assert recipe.data
    return not (has_fixed_length(recipe) and recipe.train.batch_size and recipe.data.seq_len)


def _nominal_steps(recipe: Recipe) -> int:
    tokens = (recipe.train.epochs or 1) * _NOMINAL_TOKENS
    return math.ceil(min(tokens / tokens_per_step(recipe, None), 1e15))
