"""Writes an export's folder in a given format, and holds the steps that the formats' writers share."""

import importlib
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import GenerationConfig
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from orchestrator.lineage.export_formats import ExportFormat, default_format
from orchestrator.models.config import token_ids
from orchestrator.models.footprint import EXPORT_SHARD_BYTES
from orchestrator.storage.folder_sync import write_checksums
from trainers.export import check
from trainers.export.blueprint import Origin
from trainers.export.settings import hold_to_own_tokenizer, write_json, write_tokenizer
from trainers.train.model_parts import path_of, text_body, tower_test
from trainers.train.stored import Tensors

Weights = Iterable[tuple[str, torch.Tensor]]
SAFETENSORS_METADATA = {"format": "pt"}


def write_checked(folder: Path, origin: Origin, weights: Weights, *, merge: bool = False) -> str:
    """Calls `write_in_format` with the run's default format."""
    return write_in_format(folder, origin, weights, default_format(origin.recipe.training, merge=merge))


def write_in_format(folder: Path, origin: Origin, weights: Weights, export_format: ExportFormat) -> str:
    """Writes and checks an export, and returns a sentence that says what the check covered."""
    unset_hf_deepspeed_config()  # Otherwise transformers would shard the models that are built here.
    folder.mkdir(parents=True, exist_ok=True)
    coverage: str = importlib.import_module(export_format.module).write(folder, origin, weights)
    write_checksums(folder)
    return coverage


@contextmanager
def pretrained_folder(folder: Path, origin: Origin) -> Iterator[Origin]:
    """Writes the tokenizer and processor files that `from_pretrained` reads. The block writes weights and config.

    It yields the origin with its `pad_token` filled in.
    """
    for name, settings in origin.blueprint.processors.items():
        write_json(folder / Path(name).name, settings)
    with check.load_errors_as_failures():
        pad_token = write_tokenizer(folder, origin.tokenizer_files, origin.stop_tokens)
    yield replace(origin, pad_token=pad_token)
    with check.load_errors_as_failures():
        hold_to_own_tokenizer(folder)
    for weights_file in folder.glob("*.safetensors"):  # safetensors makes its files readable only by their owner.
        shutil.copymode(folder / "tokenizer.json", weights_file)


def collect_adapter(origin: Origin, weights: Weights) -> tuple[Origin, Tensors]:
    """Returns the adapter in fp32, with its names and shapes checked, and the origin whose base those names fit."""
    origin, adapter = _in_own_class(origin, dict(require_finite((name, tensor.float()) for name, tensor in weights)))
    check.compare_names(origin, adapter)
    return origin, adapter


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


def require_finite(weights: Weights) -> Weights:
    for name, tensor in weights:
        if not tensor.isfinite().all():
            raise check.failed(f"{name} has values that are not finite")
        yield name, tensor.detach().cpu().contiguous()


def split_into_shards(weights: Weights) -> Iterator[Tensors]:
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


def write_shards(folder: Path, shards: Iterable[Tensors]) -> None:
    contents: list[list[str]] = []
    total_bytes = 0
    for shard in shards:
        save_file(
            {name: tensor.contiguous() for name, tensor in shard.items()},
            folder / f"{len(contents)}.part",
            SAFETENSORS_METADATA,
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


def write_generation_config(folder: Path, origin: Origin, config: Any) -> list[int]:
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
