"""Write weights as a PEFT or a Hugging Face folder, and check it."""

import math
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import GenerationConfig
from transformers.core_model_loading import revert_weight_conversion
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from orchestrator.messages.errors import OrchError
from orchestrator.models.config import quantisation, token_ids
from orchestrator.models.footprint import EXPORT_SHARD_BYTES
from orchestrator.models.parts import is_scale, names_tables
from orchestrator.storage.folder_sync import write_checksums
from trainers.export import check
from trainers.export.blueprint import Origin, pattern_of
from trainers.export.merge import merged_weights
from trainers.export.modelfile import MODELFILE, modelfile
from trainers.export.rounding import Rounding
from trainers.export.settings import complete_config, hold_to_own_tokenizer, write_json, write_tokenizer
from trainers.train.adapters import PEFT_ROWS, lora_config
from trainers.train.model_parts import path_of, text_body, tower_test
from trainers.train.rows import rows_in_adapter, tables_of
from trainers.train.stored import Naming, StoredWeights, Tensors, as_held, distinct_tensors

Weights = Iterable[tuple[str, torch.Tensor]]
_ROUNDINGS, _CHOOSY_ROUNDINGS = 40, 25
_NEAR_ENOUGH, _LEAST_SHARE = 0.04, 0.9
_METADATA = {"format": "pt"}
_COMPUTED = ("inv_freq", "attn.bias", "attention.bias", "masked_bias", "position_ids")  # Old files still hold these.


def write_checked(folder: Path, origin: Origin, weights: Weights, *, merge: bool = False) -> str:
    """Returns what the check covered."""
    unset_hf_deepspeed_config()  # Or transformers would shard the models that are built here.
    folder.mkdir(parents=True, exist_ok=True)
    for name, settings in origin.blueprint.processors.items():
        write_json(folder / Path(name).name, settings)
    with _failing_check():
        origin = replace(origin, pad_token=write_tokenizer(folder, origin.tokenizer_files, origin.stop_tokens))
    if origin.recipe.training.adapter:
        origin, adapter = _in_own_class(origin, dict(_finite((name, each.float()) for name, each in weights)))
        check.compare_names(origin, adapter)
        covered = _export_merge(folder, origin, adapter) if merge else _export_adapter(folder, origin, adapter)
    else:
        covered = _export_model(folder, origin, weights)
    with _failing_check():
        hold_to_own_tokenizer(folder)
    for weights_file in folder.glob("*.safetensors"):  # safetensors writes them for their owner alone.
        shutil.copymode(folder / "tokenizer.json", weights_file)
    write_checksums(folder)
    return covered


def needs_base(origin: Origin) -> bool:
    """Whether a whole model's export takes anything from the base's files."""
    skeleton = origin.base.skeleton()
    naming = Naming(skeleton)
    strangers = [name for name in origin.blueprint.names if naming.in_model(name) is None]
    return bool(_towers(origin, skeleton) or _worth_keeping(origin, strangers))


@contextmanager
def _failing_check() -> Iterator[None]:
    try:
        yield
    except OrchError:
        raise
    except Exception as error:  # It runs any of transformers' classes.
        raise check.failed(f"it does not load: {error}") from error


def _export_adapter(folder: Path, origin: Origin, adapter: Tensors) -> str:
    recipe, base = origin.recipe, origin.base
    config, skeleton = lora_config(base, recipe), base.skeleton()
    config.base_model_name_or_path, config.inference_mode = recipe.start.weights or recipe.model, True
    config.revision = None if "://" in str(recipe.model) else recipe.revision
    if tokens := rows_in_adapter(base, recipe):
        config.trainable_token_indices = {path_of(skeleton, table): tokens for table in tables_of(skeleton)}
    for key, value in vars(config).items():
        if isinstance(value, set):  # Its order would differ from one process to the next.
            setattr(config, key, sorted(value))
    config.save_pretrained(folder)
    save_file(adapter | _for_transformers(skeleton, adapter), folder / "adapter_model.safetensors", _METADATA)
    _write_generation(folder, origin, skeleton.config)
    with _failing_check():
        return check.check_adapter(folder, origin, adapter)


def _for_transformers(skeleton: Any, adapter: Tensors) -> Tensors:
    """It loads an adapter's folder by itself, and looks for DoRA's lengths and for rows under other names than PEFT."""
    copies = {f"{name}.weight": each for name, each in adapter.items() if name.endswith("magnitude_vector")}
    paths = [path_of(skeleton, end) for end in (skeleton.get_input_embeddings(), skeleton.get_output_embeddings())]
    table, head = (f"{check.PEFT_PREFIX}{path}.{PEFT_ROWS}" for path in paths)
    if table in adapter:
        copies |= {f"{name}.default": adapter.get(name, adapter[table]) for name in (table, head)}
    return {name: each.clone() for name, each in copies.items()}


def _export_merge(folder: Path, origin: Origin, adapter: Tensors) -> str:
    """Into the original weights, also for QLoRA: merging into 4-bit ones would round the adapter away.

    Rounding at random keeps the gain on average. In a very small model chance counts too, and it is tried again.
    """
    with origin.base.on_disk(origin.dtype) as base:
        origin, untied = replace(origin, base=base), names_tables(origin.recipe.lora.targets)
        with _failing_check():
            expected = check.expect_of_merge(origin, adapter)
        for seed in range(_ROUNDINGS):
            stored, witness, rounding = StoredWeights(base, origin.dtype), check.Witness(), Rounding(seed)
            merged = merged_weights(origin, stored, adapter, rounding)
            _write_model(folder, origin, witness.see(merged), stored, untied=untied)
            with _failing_check():
                covered, share = check.check_merge(folder, origin, expected, witness, rounding)
            is_choosy = rounding.at_random and seed < _CHOOSY_ROUNDINGS  # Too much is as wrong as too little.
            if share is None or 1 - _NEAR_ENOUGH <= share <= (1 + _NEAR_ENOUGH if is_choosy else math.inf):
                break
    if share is not None and share < _LEAST_SHARE:
        raise check.failed(f"a merge keeps only {share:.0%} of what was trained. Export it with --no-merge")
    return f"{covered} In 16 bits it keeps {rounding.share if share is None else share:.0%} of what was trained."


def _export_model(folder: Path, origin: Origin, weights: Weights) -> str:
    skeleton = origin.base.skeleton(origin.dtype)
    tied, known = skeleton.all_tied_weights_keys, skeleton.state_dict().keys()
    trained = _finite((tied.get(n, n), as_held(skeleton, n, each) if n in known else each) for n, each in weights)
    witness = check.Witness(check.checked_part(skeleton, origin.dtype).names)
    if not needs_base(origin):
        _write_model(folder, origin, witness.see(trained), None)
    else:
        with origin.base.on_disk(origin.dtype) as base:
            stored = StoredWeights(base, origin.dtype)
            towers = (named for layer in stored.layers(_towers(origin, skeleton)) for named in layer.items())
            _write_model(folder, origin, witness.see(chain(trained, towers)), stored)
    with _failing_check():
        return check.check_model(folder, origin, witness)


def _towers(origin: Origin, skeleton: Any) -> set[str]:
    return set(filter(tower_test(skeleton), distinct_tensors(skeleton))) if origin.base.sets_towers_apart else set()


def _worth_keeping(origin: Origin, strangers: list[str]) -> list[str]:
    """Servers use some that transformers does not. A quantised one would no longer be described by the config."""
    kept = [name for name in strangers if not (name.endswith(_COMPUTED) or is_scale(name))]
    return [] if quantisation(origin.base.settings) or not origin.base.sets_towers_apart else kept


def _in_own_class(origin: Origin, adapter: Tensors) -> tuple[Origin, Tensors]:
    """The first release adapted a checkpoint's text-only class, or else its tower too, where nothing was learnt."""
    if origin.base.sets_towers_apart:
        return origin, adapter
    own = replace(origin.base, sets_towers_apart=True)
    trained, wanted = origin.base.skeleton(), own.skeleton()
    old, new = ([text_body(lm)[0], path_of(lm, lm.get_output_embeddings())] for lm in (trained, wanted))
    is_frozen, renamed = tower_test(wanted), {}
    for name, tensor in adapter.items():
        path = name.removeprefix(check.PEFT_PREFIX)
        moves = (
            to + path.removeprefix(start) for start, to in zip(old, new, strict=True) if path.startswith(f"{start}.")
        )
        if not is_frozen(path := next(moves, path)):
            renamed[check.PEFT_PREFIX + path] = tensor
    return replace(origin, base=own), renamed


def _finite(weights: Weights) -> Weights:
    for name, tensor in weights:
        if not tensor.isfinite().all():
            raise check.failed(f"{name} has values that are not finite")
        yield name, tensor.detach().cpu().contiguous()


def _write_model(
    folder: Path, origin: Origin, weights: Weights, stored: StoredWeights | None, *, untied: bool = False
) -> None:
    """One shard in memory at a time."""
    skeleton = origin.base.skeleton()
    shards: Iterable[Tensors] = _as_in_base(origin, skeleton, _shards(weights))
    if stored and (strangers := _worth_keeping(origin, stored.strangers)):
        shards = chain(shards, _shards(stored.raw(strangers)))
    _write_shards(folder, shards)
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
    stops = _write_generation(folder, origin, origin.base.config())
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


def _shards(weights: Weights) -> Iterator[Tensors]:
    """A module's weights stay together, since its stored form may join them."""
    shard: Tensors = {}
    size, last = 0, None
    for name, tensor in weights:
        if shard and size + tensor.nbytes > EXPORT_SHARD_BYTES and name.rsplit(".", 2)[0] != last:
            yield shard
            shard, size = {}, 0
        shard[name], last = tensor, name.rsplit(".", 2)[0] if name.count(".") > 2 else None
        size += tensor.nbytes
    yield shard


def _write_shards(folder: Path, shards: Iterable[Tensors]) -> None:
    contents: list[list[str]] = []
    total_bytes = 0
    for shard in shards:
        save_file(
            {name: tensor.contiguous() for name, tensor in shard.items()}, folder / f"{len(contents)}.part", _METADATA
        )
        contents.append(list(shard))
        total_bytes += sum(tensor.nbytes for tensor in shard.values())
        shard.clear()
    files = [f"model-{number:05d}-of-{len(contents):05d}.safetensors" for number in range(1, len(contents) + 1)]
    if len(contents) > 1:
        places = {name: file for file, names in zip(files, contents, strict=True) for name in names}
        write_json(
            folder / "model.safetensors.index.json", {"metadata": {"total_size": total_bytes}, "weight_map": places}
        )
    for number, file in enumerate(files):
        (folder / f"{number}.part").rename(folder / (file if len(contents) > 1 else "model.safetensors"))


def _write_generation(folder: Path, origin: Origin, config: Any) -> list[int]:
    """Returns the tokens at which it stops."""
    generation = dict(origin.blueprint.generation or GenerationConfig.from_model_config(config).to_diff_dict())
    own = token_ids(generation.get("eos_token_id")) or token_ids(
        getattr(config.get_text_config(), "eos_token_id", None)
    )
    if (stops := token_ids(own, origin.stop_tokens)) != token_ids(generation.get("eos_token_id")):
        generation["eos_token_id"] = stops
        generation.pop("_from_model_config", None)  # transformers would be free to take the config's again.
    if generation.get("pad_token_id") is None and origin.pad_token is not None:
        generation["pad_token_id"] = origin.pad_token
    write_json(folder / "generation_config.json", generation)
    return stops
