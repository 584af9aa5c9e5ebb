"""Writes a run's adapter as a PEFT folder, and checks that PEFT loads what was trained."""

import warnings
from pathlib import Path
from typing import Any

from peft import PeftModel, get_peft_model_state_dict
from safetensors.torch import load_file, save_file

from trainers.export import check
from trainers.export.blueprint import Origin
from trainers.export.folder import (
    SAFETENSORS_METADATA,
    Weights,
    collect_adapter,
    pretrained_folder,
    write_generation_config,
)
from trainers.train.adapters import PEFT_ROWS, lora_config
from trainers.train.model_parts import path_of
from trainers.train.rows import rows_in_adapter, tables_of
from trainers.train.stored import Tensors, distinct_tensors


def write(folder: Path, origin: Origin, weights: Weights) -> str:
    """Writes and checks the adapter, and returns a sentence that says what the check covered."""
    with pretrained_folder(folder, origin) as origin:
        return _export_adapter(folder, *collect_adapter(origin, weights))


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
    save_file(
        adapter | _for_transformers(skeleton, adapter), folder / "adapter_model.safetensors", SAFETENSORS_METADATA
    )
    write_generation_config(folder, origin, skeleton.config)
    with check.load_errors_as_failures():
        return _check_adapter(folder, origin, adapter)


def _for_transformers(skeleton: Any, adapter: Tensors) -> Tensors:
    """It loads an adapter's folder by itself, and looks for DoRA's lengths and for rows under other names than PEFT."""
    copies = {f"{name}.weight": each for name, each in adapter.items() if name.endswith("magnitude_vector")}
    paths = [path_of(skeleton, end) for end in (skeleton.get_input_embeddings(), skeleton.get_output_embeddings())]
    table, head = (f"{check.PEFT_PREFIX}{path}.{PEFT_ROWS}" for path in paths)
    if table in adapter:
        copies |= {f"{name}.default": adapter.get(name, adapter[table]) for name in (table, head)}
    return {name: each.clone() for name, each in copies.items()}


def _check_adapter(folder: Path, origin: Origin, adapter: Tensors) -> str:
    part = check.checked_part(origin.base.skeleton(), origin.dtype)
    plain = check.load_part(origin.base, origin.dtype, part)
    tensors = {name: tensor for name, tensor in distinct_tensors(plain).items() if name in part.names}
    with warnings.catch_warnings(action="ignore"):
        loaded = PeftModel.from_pretrained(plain, folder, torch_device="cpu")
    found = get_peft_model_state_dict(loaded, save_embedding_layers=False)
    written = load_file(folder / "adapter_model.safetensors")  # PEFT loads none into the layers that are left out.
    check.compare_tensors(
        *({name: check.tensor_digest(side[name]) for name in adapter if name in side} for side in (adapter, written))
    )
    held = {
        name: check.tensor_digest(tensor) for name, tensor in adapter.items() if not found.get(name, tensor).is_meta
    }
    check.compare_tensors(
        held, {name: check.tensor_digest(tensor) for name, tensor in found.items() if not tensor.is_meta}
    )
    check.compare_logits(
        check.probe_logits(loaded, part),
        check.probe_logits(check.assemble_adapted_model(origin, origin.dtype, tensors, adapter), part),
        check.TOLERANCE[origin.dtype],
    )
    is_stand_in = not (origin.base.weights or origin.base_is_random)
    return (
        check.describe_coverage(plain, part)
        + " Random weights stood in for the base's, which were not downloaded." * is_stand_in
    )
