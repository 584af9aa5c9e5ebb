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
from trainers.train.modeling.adapters import PEFT_ROWS, lora_config
from trainers.train.modeling.parts import path_of
from trainers.train.modeling.stored_weights import Tensors, distinct_tensors
from trainers.train.modeling.token_rows import embedding_tables, rows_in_adapter


def write(folder: Path, origin: Origin, weights: Weights) -> str:
    """Writes and checks the adapter, and returns a sentence that says what the check covered."""
    with pretrained_folder(folder, origin) as origin:
        return _export_adapter(folder, *collect_adapter(origin, weights))


def _export_adapter(folder: Path, origin: Origin, adapter: Tensors) -> str:
    recipe, base = origin.recipe, origin.base
    config, skeleton = lora_config(base, recipe), base.structure
    config.base_model_name_or_path, config.inference_mode = recipe.start.weights or recipe.model, True
    config.revision = None if "://" in str(recipe.model) else recipe.revision
    if tokens := rows_in_adapter(base, recipe):
        config.trainable_token_indices = {path_of(skeleton, table): tokens for table in embedding_tables(skeleton)}
    for key, value in vars(config).items():
        if isinstance(value, set):  # A set's order would differ from one process to the next.
            setattr(config, key, sorted(value))
    config.save_pretrained(folder)
    save_file(
        adapter | _copies_for_transformers(skeleton, adapter),
        folder / "adapter_model.safetensors",
        SAFETENSORS_METADATA,
    )
    write_generation_config(folder, origin, skeleton.config)
    with check.load_errors_as_failures():
        return _check_adapter(folder, origin, adapter)


def _copies_for_transformers(skeleton: Any, adapter: Tensors) -> Tensors:
    """Returns copies of some tensors under the names by which transformers looks for them.

    transformers can load an adapter's folder without PEFT's loader. It then expects DoRA's magnitude vectors and the
    trained embedding rows under other names than PEFT does.
    """
    copies = {f"{name}.weight": tensor for name, tensor in adapter.items() if name.endswith("magnitude_vector")}
    paths = [
        path_of(skeleton, module) for module in (skeleton.get_input_embeddings(), skeleton.get_output_embeddings())
    ]
    table, head = (f"{check.PEFT_PREFIX}{path}.{PEFT_ROWS}" for path in paths)
    if table in adapter:
        copies |= {f"{name}.default": adapter.get(name, adapter[table]) for name in (table, head)}
    return {name: tensor.clone() for name, tensor in copies.items()}


def _check_adapter(folder: Path, origin: Origin, adapter: Tensors) -> str:
    """Loads the folder with PEFT, and compares its tensors and logits with those of the trained adapter."""
    part = check.checked_part(origin.base.structure, origin.dtype)
    base_model = check.load_part(origin.base, origin.dtype, part)
    tensors = {name: tensor for name, tensor in distinct_tensors(base_model).items() if name in part.names}
    with warnings.catch_warnings(action="ignore"):
        loaded = PeftModel.from_pretrained(base_model, folder, torch_device="cpu")
    loaded_tensors = get_peft_model_state_dict(loaded, save_embedding_layers=False)
    # The file is compared too, since PEFT loads no tensors into layers outside the checked part.
    written = load_file(folder / "adapter_model.safetensors")
    check.compare_tensors(
        *({name: check.tensor_digest(side[name]) for name in adapter if name in side} for side in (adapter, written))
    )
    expected_digests = {
        name: check.tensor_digest(tensor)
        for name, tensor in adapter.items()
        if not loaded_tensors.get(name, tensor).is_meta
    }
    check.compare_tensors(
        expected_digests,
        {name: check.tensor_digest(tensor) for name, tensor in loaded_tensors.items() if not tensor.is_meta},
    )
    check.compare_logits(
        check.probe_logits(loaded, part),
        check.probe_logits(check.assemble_adapted_model(origin, origin.dtype, tensors, adapter), part),
        check.TOLERANCE[origin.dtype],
    )
    has_random_base = not (origin.base.weights or origin.base_is_random)
    return (
        check.describe_coverage(base_model, part)
        + " Random weights stood in for the base's, which were not downloaded." * has_random_base
    )
