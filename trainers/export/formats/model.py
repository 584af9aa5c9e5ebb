"""Writes a whole transformers model, trained in full or merged with its adapter, and checks what it computes."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.nn.functional import cross_entropy
from transformers.core_model_loading import revert_weight_conversion

from orchestrator.data.prepared.reader import PackedSequence
from orchestrator.messages.errors import OrchError
from orchestrator.models.config import quantisation, read_config, token_ids
from orchestrator.models.parts import includes_embeddings, is_scale
from orchestrator.runs.records.training_inputs import ModelSetup
from trainers.export import check
from trainers.export.blueprint import Origin, pattern_of
from trainers.export.folder import (
    Weights,
    collect_adapter,
    pretrained_folder,
    require_finite,
    split_into_shards,
    write_generation_config,
    write_shards,
)
from trainers.export.merge import Rounding, merged_weights
from trainers.export.modelfile import MODELFILE, modelfile
from trainers.export.settings import complete_config
from trainers.train.batches import Example, examples_of
from trainers.train.modeling.base import Base
from trainers.train.modeling.parts import unwrap_peft
from trainers.train.modeling.stored_weights import NameMapping, StoredWeights, Tensors, distinct_tensors, to_model_dtype

# A merge is rounded with up to this many seeds. The first ones are also rejected for exaggerating the training's gain.
_MAX_SEEDS, _STRICT_SEEDS = 40, 25
_SHARE_TOLERANCE = 0.04  # A seed is accepted if the share of the gain that it keeps is this close to 1.
_MIN_KEPT_SHARE = 0.9  # The export fails if the last seed keeps less than this share of the gain.
# Old model files hold these buffers, which transformers computes for itself.
_COMPUTED_BUFFERS = ("inv_freq", "attn.bias", "attention.bias", "masked_bias", "position_ids")
_MIN_GAIN_NATS_PER_TOKEN = 1e-5  # A smaller gain cannot be told from fp32's rounding errors.
_MERGE_TOLERANCE_FACTOR = 4  # A merge rounds every weight again, so its logits get this many times the usual tolerance.
_MAX_TOKENS_TIMES_PARAMETERS = 1e11  # This limit keeps a forward pass over the sample to a few seconds on a CPU.
_MAX_SAMPLE_TOKENS = 8192


def write(folder: Path, origin: Origin, weights: Weights) -> str:
    """Writes and checks the model, and returns a sentence that says what the check covered."""
    with pretrained_folder(folder, origin) as origin:
        if origin.recipe.training.adapter:
            return _export_merge(folder, *collect_adapter(origin, weights))
        return _export_model(folder, origin, weights)


@dataclass
class _WeightRecorder:
    """Records the digest of each weight on its way to the files, and keeps the tensors whose names are `wanted`."""

    wanted: Collection[str] = ()
    digests: dict[str, str] = field(default_factory=dict)
    held: Tensors = field(default_factory=dict)

    def record(self, weights: Iterable[tuple[str, torch.Tensor]]) -> Iterator[tuple[str, torch.Tensor]]:
        """Yields the weights unchanged, recording each."""
        for name, tensor in weights:
            if name in self.digests:
                raise check.failed(f"{name} was trained as two tensors, which its config ties together")
            self.digests[name] = check.tensor_digest(tensor)
            if name in self.wanted:
                self.held[name] = tensor
            yield name, tensor


def needs_base(origin: Origin) -> bool:
    """Returns whether the export of a fully trained model copies any tensors from the base's files."""
    skeleton = origin.base.structure
    naming = NameMapping(skeleton)
    extra_names = [name for name in origin.blueprint.names if naming.in_model(name) is None]
    return bool(_tower_names(origin, skeleton) or _extra_tensors_to_copy(origin, extra_names))


def _export_model(folder: Path, origin: Origin, weights: Weights) -> str:
    """Writes and checks a fully trained model. Tensors that were not trained are copied from the base's files."""
    skeleton = origin.base.skeleton(origin.dtype)
    tied, known = skeleton.all_tied_weights_keys, skeleton.state_dict().keys()
    trained = require_finite(
        (tied.get(name, name), to_model_dtype(skeleton, name, tensor) if name in known else tensor)
        for name, tensor in weights
    )
    recorder = _WeightRecorder(check.checked_part(skeleton, origin.dtype).names)
    if not needs_base(origin):
        _write_model(folder, origin, recorder.record(trained), None)
    else:
        with origin.base.on_disk(origin.dtype) as base:
            stored = StoredWeights(base, origin.dtype)
            towers = (
                named_tensor
                for layer in stored.layers(_tower_names(origin, skeleton))
                for named_tensor in layer.items()
            )
            _write_model(folder, origin, recorder.record(chain(trained, towers)), stored)
    with check.load_errors_as_failures():
        return _check_model(folder, origin, recorder)


def _export_merge(folder: Path, origin: Origin, adapter: Tensors) -> str:
    """Merges the adapter into its base, and writes and checks the result.

    QLoRA is also merged into the original weights, since 4-bit weights would round the adapter away. Stochastic
    rounding keeps the training's gain on average, but in a very small model one draw can be far off, so the merge may
    be repeated with other seeds.
    """
    with origin.base.on_disk(origin.dtype) as base:
        origin, untied = replace(origin, base=base), includes_embeddings(origin.recipe.lora.targets)
        with check.load_errors_as_failures():
            expected = _merge_reference(origin, adapter)
        for seed in range(_MAX_SEEDS):
            stored, recorder, rounding = StoredWeights(base, origin.dtype), _WeightRecorder(), Rounding(seed)
            merged = merged_weights(origin, stored, adapter, rounding)
            _write_model(folder, origin, recorder.record(merged), stored, untied=untied)
            with check.load_errors_as_failures():
                coverage, share = _check_merge(folder, origin, expected, recorder, rounding)
            is_strict = rounding.is_stochastic and seed < _STRICT_SEEDS
            if share is None or 1 - _SHARE_TOLERANCE <= share <= (1 + _SHARE_TOLERANCE if is_strict else math.inf):
                break
    if share is not None and share < _MIN_KEPT_SHARE:
        raise check.failed(f"a merge keeps only {share:.0%} of what was trained. Export it with --no-merge")
    return f"{coverage} In 16 bits it keeps {rounding.share if share is None else share:.0%} of what was trained."


def _tower_names(origin: Origin, skeleton: Any) -> set[str]:
    """Returns the names of the tensors in a multimodal model's frozen vision and audio towers."""
    return set(filter(origin.base.frozen_predicate(skeleton), distinct_tensors(skeleton)))


def _extra_tensors_to_copy(origin: Origin, extra_names: list[str]) -> list[str]:
    """Chooses which of the base's tensors that transformers does not load are copied to the export.

    Inference servers use some of them, such as a layer that predicts several tokens. None is copied from a quantised
    base, since the export's config would not describe it.
    """
    kept = [name for name in extra_names if not (name.endswith(_COMPUTED_BUFFERS) or is_scale(name))]
    return [] if quantisation(origin.base.settings) or not origin.base.freezes_towers else kept


def _write_model(
    folder: Path, origin: Origin, weights: Weights, stored: StoredWeights | None, *, untied: bool = False
) -> None:
    """Writes the weights, the configs and Ollama's Modelfile, with one shard in memory at a time."""
    skeleton = origin.base.skeleton()
    shards: Iterable[Tensors] = _in_base_layout(origin, skeleton, split_into_shards(weights))
    if stored and (extra_names := _extra_tensors_to_copy(origin, stored.unused_tensors)):
        shards = chain(shards, split_into_shards(stored.raw(extra_names)))
    write_shards(folder, shards)
    config = skeleton.config
    config.architectures = [type(skeleton).__name__]
    for section in (config, *filter(None, (getattr(config, name) for name in config.sub_configs))):
        section.dtype = origin.dtype
    for section in (config, config.get_text_config()):
        eos = getattr(section, "eos_token_id", None)
        if eos is not None and (new_stops := [token for token in origin.stop_tokens if token not in token_ids(eos)]):
            # A single id stays a single id, since converters to other formats cannot read a list.
            section.eos_token_id = [*eos, *new_stops] if isinstance(eos, list) else new_stops[0]
        if untied:
            section.tie_word_embeddings = False
    config.save_pretrained(folder)
    complete_config(folder, caps_attention=bool(origin.base.exact_attention()))
    stops = write_generation_config(folder, origin, origin.base.config())
    (folder / MODELFILE).write_text(modelfile(origin, stops), encoding="utf-8")


def _in_base_layout(origin: Origin, skeleton: Any, shards: Iterable[Tensors]) -> Iterator[Tensors]:
    """Yields the shards with the names and layout of the base's files, which can differ from those in training."""
    names, prefix = origin.blueprint.names, f"{skeleton.base_model_prefix}."
    naming, patterns = NameMapping(skeleton), set(map(pattern_of, names))
    # Every name must be looked up, since each lookup marks the conversions that it uses.
    if any([naming.in_model(name) for name in names]):  # noqa: C419
        skeleton._weight_conversions = [transform for transform in naming.transforms if transform.was_used()]
    for shard in shards:
        reverted = revert_weight_conversion(skeleton, dict(shard))
        shard.clear()
        unprefixed = {
            name
            for name in reverted
            if pattern_of(name) not in patterns and pattern_of(name.removeprefix(prefix)) in patterns
        }
        yield {name.removeprefix(prefix) if name in unprefixed else name: reverted.pop(name) for name in list(reverted)}


def _check_model(folder: Path, origin: Origin, recorder: _WeightRecorder) -> str:
    """Compares the folder's tensors and logits with those of the weights that were written."""
    skeleton = origin.base.structure
    part = check.checked_part(skeleton, origin.dtype)
    check.compare_tensors(dict.fromkeys(recorder.digests, ""), dict.fromkeys(distinct_tensors(skeleton), ""))
    expected = check.probe_logits(check.assemble_model(origin.base, origin.dtype, recorder.held), part)
    recorder.held.clear()
    loaded, part = _load_folder(folder, origin, recorder, part, origin.dtype)
    check.compare_logits(check.probe_logits(loaded, part), expected, check.TOLERANCE[origin.dtype])
    return check.describe_coverage(loaded, part)


class _TrainedRows(NamedTuple):
    """A few of the run's training rows, on which a merge is checked."""

    examples: Sequence[Example]
    sides: int  # A row has this many consecutive examples: two for a preference pair, and otherwise one.

    @classmethod
    def of(cls, sample: Sequence[PackedSequence], sides: int, parameters: int) -> "_TrainedRows":
        """Takes every whole row of the sample that still fits within the limit of tokens, which may be none.

        Rows with images are left out, since without their images they would not show what was learnt.
        """
        examples, kept = examples_of(sample), list[Example]()
        tokens_left = min(_MAX_SAMPLE_TOKENS, _MAX_TOKENS_TIMES_PARAMETERS / parameters)
        for row in (examples[start : start + sides] for start in range(0, len(examples), sides)):
            if (tokens := sum(len(example.tokens) for example in row)) <= tokens_left and not row[0].images:
                kept, tokens_left = kept + row, tokens_left - tokens
        return cls(kept, sides)

    @property
    def trained_tokens(self) -> int:
        return sum(int(example.trained.sum()) for example in self.examples)

    @torch.no_grad()
    def log_prob(self, model: Any) -> float:
        """Returns the log-probability of the trained tokens. That of a rejected answer is subtracted, not added."""
        total = 0.0
        for index, example in enumerate(self.examples):
            tokens, trained = torch.from_numpy(example.tokens)[None], torch.from_numpy(example.trained[1:])
            logits = unwrap_peft(model.eval())(input_ids=tokens, use_cache=False).logits[0, :-1][trained]
            loss = float(cross_entropy(logits, tokens[0, 1:][trained], reduction="none").double().sum())
            total += loss if index % self.sides else -loss
        return total


class _MergeReference(NamedTuple):
    """What the base computes before and after its adapter is added, against which a merge is checked.

    It is computed in fp32, since the rounding errors of 16-bit sums would hide a small adapter.
    """

    logits_before: torch.Tensor
    logits_after: torch.Tensor
    rows: _TrainedRows
    log_prob_before: float
    log_prob_after: float


def _merge_reference(origin: Origin, adapter: Tensors) -> _MergeReference:
    skeleton = origin.base.structure
    part = check.checked_part(skeleton, origin.dtype)
    sample = origin.sample if part.layers is None else ()
    rows = _TrainedRows.of(sample, origin.recipe.training.objective.sides, skeleton.num_parameters())
    tensors = check.read_part(origin.base, origin.dtype, part)
    plain = check.assemble_model(origin.base, torch.float32, tensors)
    before, log_prob_before = check.probe_logits(plain, part), rows.log_prob(plain)
    del plain
    trained = check.assemble_adapted_model(origin, torch.float32, tensors, adapter)
    return _MergeReference(before, check.probe_logits(trained, part), rows, log_prob_before, rows.log_prob(trained))


def _check_merge(
    folder: Path, origin: Origin, expected: _MergeReference, recorder: _WeightRecorder, rounding: Rounding
) -> tuple[str, float | None]:
    """Returns what the check covered, and the share of the training's gain that is left after rounding to 16 bits.

    The gain is the rise in the log-probability of some training rows. The share is None unless the whole model is run,
    the weights were rounded to 16 bits, and the rows show a gain.
    """
    part = check.checked_part(origin.base.structure, origin.dtype)
    loaded, part = _load_folder(folder, origin, recorder, part, torch.float32)
    logits, is_16_bit = check.probe_logits(loaded, part), rounding.is_stochastic or origin.dtype != torch.float32
    rounded_to = torch.bfloat16 if rounding.is_stochastic and origin.dtype == torch.float32 else origin.dtype
    check.compare_logits(logits, expected.logits_after, _MERGE_TOLERANCE_FACTOR * check.TOLERANCE[rounded_to])
    if check.logit_error(logits, expected.logits_after) > max(
        check.TOLERANCE[torch.float32], 10 * check.logit_error(logits, expected.logits_before)
    ):
        raise check.failed("its logits are still the base's")
    gain = expected.log_prob_after - expected.log_prob_before
    is_measured = is_16_bit and gain > _MIN_GAIN_NATS_PER_TOKEN * expected.rows.trained_tokens
    share = (expected.rows.log_prob(loaded) - expected.log_prob_before) / gain if is_measured else None
    return check.describe_coverage(loaded, part), share


def as_base(folder: Path, origin: Origin) -> Base:
    """Returns the model that `write` has put in a folder, as a base that can be loaded."""
    setup = ModelSetup(caps_attention=origin.base.setup.caps_attention, has_images=origin.base.setup.has_images)
    return Base(read_config(str(folder), None), str(folder), setup=setup, freezes_towers=origin.base.freezes_towers)


def _load_folder(
    folder: Path, origin: Origin, recorder: _WeightRecorder, part: check.CheckedPart, dtype: torch.dtype
) -> tuple[Any, check.CheckedPart]:
    """Compares the folder's tensors with those that were written, and returns the loaded model and its part to run."""
    exported = as_base(folder, origin)
    try:
        layers = StoredWeights(exported, origin.dtype).layers()
        digests = {name: check.tensor_digest(tensor) for layer in layers for name, tensor in layer.items()}
    except OrchError as error:
        raise check.failed(str(error).partition(". ")[0]) from error
    check.compare_tensors(recorder.digests, digests)
    part = part._replace(names=part.names | (digests.keys() - distinct_tensors(origin.base.structure).keys()))
    return check.load_part(exported, dtype, part), part
