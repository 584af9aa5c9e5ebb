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

from orchestrator.models.config import token_ids
from orchestrator.models.export_formats import ExportFormat, default_format
from orchestrator.models.footprint import EXPORT_SHARD_BYTES
from orchestrator.models.images import processor_files
from orchestrator.storage.folder_sync import write_checksums
from trainers.export import check
from trainers.export.blueprint import Origin
from trainers.export.settings import pin_tokenizer_class, write_json, write_tokenizer
from trainers.train.modeling.parts import path_of, text_body, tower_predicate
from trainers.train.modeling.stored_weights import Tensors

Weights = Iterable[tuple[str, torch.Tensor]]
SAFETENSORS_METADATA = {"format": "pt"}


def write_checked(folder: Path, origin: Origin, weights: Weights, *, merge: bool = False) -> str:
    """Calls `write_in_format` with the run's default format."""
    return write_in_format(folder, origin, weights, default_format(origin.recipe.training, merge=merge))


def write_in_format(folder: Path, origin: Origin, weights: Weights, export_format: ExportFormat) -> str:
    """Writes and checks an export, and returns a sentence that says what the check covered."""
    unset_hf_deepspeed_config()  # Otherwise transformers would shard the models that are built here.
    folder.mkdir(parents=True, exist_ok=True)
    origin = replace(origin, weight_type=export_format.weight_type)
    coverage: str = importlib.import_module(export_format.module).write(folder, origin, weights)
    write_checksums(folder)
    return coverage


@contextmanager
def pretrained_folder(folder: Path, origin: Origin) -> Iterator[Origin]:
    """Writes the tokenizer and processor files that `from_pretrained` reads. The block writes weights and config.

    It yields the origin with its `pad_token` filled in.
    """
    processors, images = origin.blueprint.processors, origin.base.setup.image_processor
    for name, settings in (processor_files(processors, images) if images else processors).items():
        write_json(folder / Path(name).name, settings)
    with check.load_errors_as_failures():
        pad_token = write_tokenizer(folder, origin.tokenizer_files, origin.stop_tokens)
    yield replace(origin, pad_token=pad_token)
    with check.load_errors_as_failures():
        pin_tokenizer_class(folder)
    for weights_file in folder.glob("*.safetensors"):  # safetensors makes its files readable only by their owner.
        shutil.copymode(folder / "tokenizer.json", weights_file)


def collect_adapter(origin: Origin, weights: Weights) -> tuple[Origin, Tensors]:
    """Returns the adapter in fp32, with its names and shapes checked, and the origin whose base those names fit."""
    origin, adapter = _adapter_for_full_class(
        origin, dict(require_finite((name, tensor.float()) for name, tensor in weights))
    )
    check.compare_names(origin, adapter)
    return origin, adapter


def _adapter_for_full_class(origin: Origin, adapter: Tensors) -> tuple[Origin, Tensors]:
    """Renames an adapter of the first release so that it fits the class that its base's config.json names.

    For a multimodal base, that release adapted either the text-only class or the vision and audio towers too. The
    towers' adapters learnt nothing, and are dropped. An adapter of any later release is returned unchanged.
    """
    if origin.base.freezes_towers:
        return origin, adapter
    full_base = replace(origin.base, freezes_towers=True)
    trained_model, full_model = origin.base.skeleton(), full_base.skeleton()
    old_paths, new_paths = (
        [text_body(lm)[0], path_of(lm, lm.get_output_embeddings())] for lm in (trained_model, full_model)
    )
    is_frozen, renamed = tower_predicate(full_model), {}
    for name, tensor in adapter.items():
        path = name.removeprefix(check.PEFT_PREFIX)
        moved_paths = (
            new_path + path.removeprefix(old_path)
            for old_path, new_path in zip(old_paths, new_paths, strict=True)
            if path.startswith(f"{old_path}.")
        )
        if not is_frozen(path := next(moved_paths, path)):
            renamed[check.PEFT_PREFIX + path] = tensor
    return replace(origin, base=full_base), renamed


def require_finite(weights: Weights) -> Weights:
    """Yields the weights on the CPU, and fails the check at any NaN or infinity."""
    for name, tensor in weights:
        if not tensor.isfinite().all():
            raise check.failed(f"{name} has values that are not finite")
        yield name, tensor.detach().cpu().contiguous()


def split_into_shards(weights: Weights) -> Iterator[Tensors]:
    """Groups weights into shards. A module's weights stay in one shard, since its stored form may fuse them."""
    shard: Tensors = {}
    shard_bytes, last_module = 0, None
    for name, tensor in weights:
        if shard and shard_bytes + tensor.nbytes > EXPORT_SHARD_BYTES and name.rsplit(".", 2)[0] != last_module:
            yield shard
            shard, shard_bytes = {}, 0
        shard[name], last_module = tensor, name.rsplit(".", 2)[0] if name.count(".") > 2 else None
        shard_bytes += tensor.nbytes
    yield shard


def write_shards(folder: Path, shards: Iterable[Tensors]) -> None:
    """Writes safetensors files, and their index if there are several. Each shard is emptied once it is written."""
    names_by_shard: list[list[str]] = []
    total_bytes = 0
    for shard in shards:
        save_file(
            {name: tensor.contiguous() for name, tensor in shard.items()},
            folder / f"{len(names_by_shard)}.part",
            SAFETENSORS_METADATA,
        )
        names_by_shard.append(list(shard))
        total_bytes += sum(tensor.nbytes for tensor in shard.values())
        shard.clear()
    files = [
        f"model-{number:05d}-of-{len(names_by_shard):05d}.safetensors" for number in range(1, len(names_by_shard) + 1)
    ]
    if len(names_by_shard) > 1:
        weight_map = {name: file for file, names in zip(files, names_by_shard, strict=True) for name in names}
        write_json(
            folder / "model.safetensors.index.json", {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
        )
    for number, file in enumerate(files):
        (folder / f"{number}.part").rename(folder / (file if len(names_by_shard) > 1 else "model.safetensors"))


def write_generation_config(folder: Path, origin: Origin, config: Any) -> list[int]:
    """Writes generation_config.json, and returns the tokens at which generation stops."""
    generation = dict(origin.blueprint.generation or GenerationConfig.from_model_config(config).to_diff_dict())
    base_stops = token_ids(generation.get("eos_token_id")) or token_ids(
        getattr(config.get_text_config(), "eos_token_id", None)
    )
    if (stops := token_ids(base_stops, origin.stop_tokens)) != token_ids(generation.get("eos_token_id")):
        generation["eos_token_id"] = stops
        # With this key, transformers could take the stop tokens from config.json again.
        generation.pop("_from_model_config", None)
    if generation.get("pad_token_id") is None and origin.pad_token is not None:
        generation["pad_token_id"] = origin.pad_token
    write_json(folder / "generation_config.json", generation)
    return stops
