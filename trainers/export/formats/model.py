"""Writes a whole transformers model, trained in full or merged with its adapter, and checks what it computes."""

import math
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers.core_model_loading import revert_weight_conversion

from orchestrator.messages.errors import OrchError
from orchestrator.models.config import quantisation, read_config, token_ids
from orchestrator.models.parts import is_scale, names_tables
from orchestrator.runs.records.training_inputs import USUAL_SETUP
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
from trainers.export.merge import merged_weights
from trainers.export.modelfile import MODELFILE, modelfile
from trainers.export.rounding import Rounding
from trainers.export.settings import complete_config
from trainers.export.trained_rows import TrainedRows
from trainers.train.base import Base
from trainers.train.model_parts import tower_test
from trainers.train.stored import Naming, StoredWeights, Tensors, as_held, distinct_tensors

_ROUNDINGS, _CHOOSY_ROUNDINGS = 40, 25
_NEAR_ENOUGH, _LEAST_SHARE = 0.04, 0.9
_COMPUTED = ("inv_freq", "attn.bias", "attention.bias", "masked_bias", "position_ids")  # Old files still hold these.
_LEAST_GAIN = 1e-5  # In nats a token. Less cannot be told from the rounding of fp32.
_MERGE_ROUNDING = 4  # Times that. A merge rounds every weight again.


def write(folder: Path, origin: Origin, weights: Weights) -> str:
    """Writes and checks the model, and returns a sentence that says what the check covered."""
    with pretrained_folder(folder, origin) as origin:
        if origin.recipe.training.adapter:
            return _export_merge(folder, *collect_adapter(origin, weights))
        return _export_model(folder, origin, weights)


@dataclass
class Witness:
    """Notes the weights on their way to the files, and holds on to those that are `wanted`."""

    wanted: Collection[str] = ()
    digests: dict[str, str] = field(default_factory=dict)
    held: Tensors = field(default_factory=dict)

    def see(self, weights: Iterable[tuple[str, torch.Tensor]]) -> Iterator[tuple[str, torch.Tensor]]:
        for name, tensor in weights:
            if name in self.digests:
                raise check.failed(f"{name} was trained as two tensors, which its config ties together")
            self.digests[name] = check.tensor_digest(tensor)
            if name in self.wanted:
                self.held[name] = tensor
            yield name, tensor


def needs_base(origin: Origin) -> bool:
    """Whether a whole model's export takes anything from the base's files."""
    skeleton = origin.base.skeleton()
    naming = Naming(skeleton)
    strangers = [name for name in origin.blueprint.names if naming.in_model(name) is None]
    return bool(_towers(origin, skeleton) or _worth_keeping(origin, strangers))


def _export_model(folder: Path, origin: Origin, weights: Weights) -> str:
    skeleton = origin.base.skeleton(origin.dtype)
    tied, known = skeleton.all_tied_weights_keys, skeleton.state_dict().keys()
    trained = require_finite(
        (tied.get(n, n), as_held(skeleton, n, each) if n in known else each) for n, each in weights
    )
    witness = Witness(check.checked_part(skeleton, origin.dtype).names)
    if not needs_base(origin):
        _write_model(folder, origin, witness.see(trained), None)
    else:
        with origin.base.on_disk(origin.dtype) as base:
            stored = StoredWeights(base, origin.dtype)
            towers = (named for layer in stored.layers(_towers(origin, skeleton)) for named in layer.items())
            _write_model(folder, origin, witness.see(chain(trained, towers)), stored)
    with check.load_errors_as_failures():
        return _check_model(folder, origin, witness)


def _export_merge(folder: Path, origin: Origin, adapter: Tensors) -> str:
    """Into the original weights, also for QLoRA: merging into 4-bit ones would round the adapter away.

    Rounding at random keeps the gain on average. In a very small model chance counts too, and it is tried again.
    """
    with origin.base.on_disk(origin.dtype) as base:
        origin, untied = replace(origin, base=base), names_tables(origin.recipe.lora.targets)
        with check.load_errors_as_failures():
            expected = _expect_of_merge(origin, adapter)
        for seed in range(_ROUNDINGS):
            stored, witness, rounding = StoredWeights(base, origin.dtype), Witness(), Rounding(seed)
            merged = merged_weights(origin, stored, adapter, rounding)
            _write_model(folder, origin, witness.see(merged), stored, untied=untied)
            with check.load_errors_as_failures():
                covered, share = _check_merge(folder, origin, expected, witness, rounding)
            is_choosy = rounding.at_random and seed < _CHOOSY_ROUNDINGS  # Too much is as wrong as too little.
            if share is None or 1 - _NEAR_ENOUGH <= share <= (1 + _NEAR_ENOUGH if is_choosy else math.inf):
                break
    if share is not None and share < _LEAST_SHARE:
        raise check.failed(f"a merge keeps only {share:.0%} of what was trained. Export it with --no-merge")
    return f"{covered} In 16 bits it keeps {rounding.share if share is None else share:.0%} of what was trained."


def _towers(origin: Origin, skeleton: Any) -> set[str]:
    return set(filter(tower_test(skeleton), distinct_tensors(skeleton))) if origin.base.sets_towers_apart else set()


def _worth_keeping(origin: Origin, strangers: list[str]) -> list[str]:
    """Servers use some that transformers does not. A quantised one would no longer be described by the config."""
    kept = [name for name in strangers if not (name.endswith(_COMPUTED) or is_scale(name))]
    return [] if quantisation(origin.base.settings) or not origin.base.sets_towers_apart else kept


def _write_model(
    folder: Path, origin: Origin, weights: Weights, stored: StoredWeights | None, *, untied: bool = False
) -> None:
    """One shard in memory at a time."""
    skeleton = origin.base.skeleton()
    shards: Iterable[Tensors] = _as_in_base(origin, skeleton, split_into_shards(weights))
    if stored and (strangers := _worth_keeping(origin, stored.strangers)):
        shards = chain(shards, split_into_shards(stored.raw(strangers)))
    write_shards(folder, shards)
    config = skeleton.config
    config.architectures = [type(skeleton).__name__]
    for part in (config, *filter(None, (getattr(config, name) for name in config.sub_configs))):
        part.dtype = origin.dtype
    for part in (config, config.get_text_config()):
        own = getattr(part, "eos_token_id", None)
        if own is not None and (more := [each for each in origin.stop_tokens if each not in token_ids(own)]):
            part.eos_token_id = [*own, *more] if isinstance(own, list) else more[0]  # Converters read a single one.
        if untied:
            part.tie_word_embeddings = False
    config.save_pretrained(folder)
    complete_config(folder, caps_attention=bool(origin.base.exact_attention()))
    stops = write_generation_config(folder, origin, origin.base.config())
    (folder / MODELFILE).write_text(modelfile(origin.tokenizer_files, stops), encoding="utf-8")


def _as_in_base(origin: Origin, skeleton: Any, shards: Iterable[Tensors]) -> Iterator[Tensors]:
    """Some architectures are stored under other names, or in another layout, than they are trained in."""
    names, prefix = origin.blueprint.names, f"{skeleton.base_model_prefix}."
    naming, patterns = Naming(skeleton), set(map(pattern_of, names))
    if any([naming.in_model(name) for name in names]):  # noqa: C419  Each marks the conversions that it uses.
        skeleton._weight_conversions = [each for each in naming.transforms if each.was_used()]
    for shard in shards:
        reverted = revert_weight_conversion(skeleton, dict(shard))
        shard.clear()
        bare = {
            name
            for name in reverted
            if pattern_of(name) not in patterns and pattern_of(name.removeprefix(prefix)) in patterns
        }
        yield {name.removeprefix(prefix) if name in bare else name: reverted.pop(name) for name in list(reverted)}


def _check_model(folder: Path, origin: Origin, witness: Witness) -> str:
    skeleton = origin.base.skeleton()
    part = check.checked_part(skeleton, origin.dtype)
    check.compare_tensors(dict.fromkeys(witness.digests, ""), dict.fromkeys(distinct_tensors(skeleton), ""))
    expected = check.probe_logits(check.assemble_model(origin.base, origin.dtype, witness.held), part)
    witness.held.clear()
    loaded, part = _load_folder(folder, origin, witness, part, origin.dtype)
    check.compare_logits(check.probe_logits(loaded, part), expected, check.TOLERANCE[origin.dtype])
    return check.describe_coverage(loaded, part)


class Expected(NamedTuple):
    """What a base and its adapter compute, in fp32: the rounding of narrower sums would hide a small adapter."""

    before: torch.Tensor  # Logits.
    after: torch.Tensor
    rows: TrainedRows
    fit_before: float
    fit_after: float


def _expect_of_merge(origin: Origin, adapter: Tensors) -> Expected:
    skeleton = origin.base.skeleton()
    part = check.checked_part(skeleton, origin.dtype)
    sample = origin.sample if part.layers is None else ()
    rows = TrainedRows.of(sample, origin.recipe.training.objective.sides, skeleton.num_parameters())
    tensors = check.read_part(origin.base, origin.dtype, part)
    plain = check.assemble_model(origin.base, torch.float32, tensors)
    before, fit_before = check.probe_logits(plain, part), rows.fit(plain)
    del plain
    trained = check.assemble_adapted_model(origin, torch.float32, tensors, adapter)
    return Expected(before, check.probe_logits(trained, part), rows, fit_before, rows.fit(trained))


def _check_merge(
    folder: Path, origin: Origin, expected: Expected, witness: Witness, rounding: Rounding
) -> tuple[str, float | None]:
    """Returns what it covered, and the share of the training's gain that is left in 16 bits.

    That is measured on trained rows where the whole model runs here and they show a gain. Otherwise it is None.
    """
    part = check.checked_part(origin.base.skeleton(), origin.dtype)
    loaded, part = _load_folder(folder, origin, witness, part, torch.float32)
    found, is_narrow = check.probe_logits(loaded, part), rounding.at_random or origin.dtype != torch.float32
    spacing = torch.bfloat16 if rounding.at_random and origin.dtype == torch.float32 else origin.dtype
    check.compare_logits(found, expected.after, _MERGE_ROUNDING * check.TOLERANCE[spacing])
    if check.logit_error(found, expected.after) > max(
        check.TOLERANCE[torch.float32], 10 * check.logit_error(found, expected.before)
    ):
        raise check.failed("its logits are still the base's")
    gain = expected.fit_after - expected.fit_before
    is_measured = is_narrow and gain > _LEAST_GAIN * expected.rows.trained_tokens
    share = (expected.rows.fit(loaded) - expected.fit_before) / gain if is_measured else None
    return check.describe_coverage(loaded, part), share


def _load_folder(
    folder: Path, origin: Origin, witness: Witness, part: check.Part, dtype: torch.dtype
) -> tuple[Any, check.Part]:
    """Compares its tensors, and returns the part of it that is run."""
    setup = USUAL_SETUP.replace(caps_attention=origin.base.setup.caps_attention)
    exported = Base(
        read_config(str(folder), None), str(folder), setup=setup, sets_towers_apart=origin.base.sets_towers_apart
    )
    try:
        layers = StoredWeights(exported, origin.dtype).layers()
        found = {name: check.tensor_digest(tensor) for layer in layers for name, tensor in layer.items()}
    except OrchError as error:
        raise check.failed(str(error).partition(". ")[0]) from error
    check.compare_tensors(witness.digests, found)
    part = part._replace(names=part.names | (found.keys() - distinct_tensors(origin.base.skeleton()).keys()))
    return check.load_part(exported, dtype, part), part
