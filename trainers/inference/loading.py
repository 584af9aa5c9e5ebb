"""Finds the files of a model that is to answer prompts, and loads it in transformers."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import GenerationConfig

from orchestrator.lineage.adapters import WEIGHTS
from orchestrator.models.config import (
    BNB_4BIT,
    DEQUANTISED_FORMATS,
    quantisation,
    read_config,
    read_settings,
    token_ids,
)
from orchestrator.models.context import with_extended_context
from orchestrator.runs.records.spec import RunSpec
from trainers.export.run_folders import RunFolders
from trainers.train.hardware import DTYPES, default_precision
from trainers.train.modeling.adapters import adapter_weights, add_adapters
from trainers.train.modeling.base import CPU, Base, with_saved_weights
from trainers.train.modeling.by_layer import load_by_layer
from trainers.train.modeling.quantised import load_in_4_bits

_USABLE_GPU_SHARE, _RESERVED_BYTES_PER_GPU = 0.9, 3 * 2**30


@dataclass(frozen=True)
class ModelFiles:
    """A whole model, and perhaps an adapter on it. `spec` is of the run that names or trained them."""

    spec: RunSpec
    location: str  # This is a folder or a hub id.
    adapter: Path | None = None

    @classmethod
    def of_result(cls, folders: RunFolders, result: Path) -> "ModelFiles":
        """Returns the files of a run's result, which is in the folder `result`."""
        if folders.spec.recipe.training.adapter:
            return cls(folders.spec, folders.base(), result)
        return cls(folders.spec, str(result))

    @property
    def config(self) -> dict[str, Any]:
        """The model's config. An adapter gets the context that it was trained with, which its base's config lacks."""
        config = read_config(self.location, self.spec.recipe.revision)
        return with_extended_context(config, self.spec.recipe) if self.adapter else config

    @property
    def stops(self) -> list[int]:
        """The tokens at which the model's own settings end an answer."""
        location = str(self.adapter or self.location)
        generation = read_settings(location, self.spec.recipe.revision, "generation_config.json") or {}
        return token_ids(generation.get("eos_token_id"))


def load(files: ModelFiles) -> tuple[Any, bool]:
    """Loads a model across all GPUs, and returns it with whether it had to be loaded in 4 bits to fit."""
    spec, location, adapter = files.spec, files.location, files.adapter
    recipe, on_gpu = spec.recipe, torch.cuda.is_available()
    base = with_saved_weights(
        Base(files.config, setup=spec.setup, trains_vision=recipe.trains_vision_tower), location, recipe.revision
    )
    dtype = DTYPES[default_precision(torch.cuda.get_device_capability() if on_gpu else None, spec.setup)]
    device, attention = torch.device("cuda", 0) if on_gpu else CPU, base.exact_attention()
    placement = {"device_map": "auto"} if on_gpu else {}
    needs_4_bits = (
        recipe.training.quantised and base.skeleton().num_parameters() * dtype.itemsize > _gpu_bytes_for_weights()
    )
    if needs_4_bits or (recipe.training.adapter and quantisation(base.settings) == BNB_4BIT):
        model = load_in_4_bits(base, dtype, device, attention, sharded=False, spread=on_gpu)
    elif quantisation(base.settings) in DEQUANTISED_FORMATS and torch.cuda.device_count() <= 1:
        model = load_by_layer(base, dtype, device, attention)
    else:
        model = base.load(dtype, CPU, **attention, **placement)
    model.generation_config = GenerationConfig()  # The model's own settings may sample, or penalise repetition.
    return (_load_adapter(model, base, spec, adapter) if adapter else model).eval(), needs_4_bits


def _gpu_bytes_for_weights() -> float:
    """Returns the GPU memory that is left for weights beside a batch's KV cache, or infinity without a GPU."""
    totals = (torch.cuda.mem_get_info(gpu)[1] for gpu in range(torch.cuda.device_count()))
    return sum(_USABLE_GPU_SHARE * total - _RESERVED_BYTES_PER_GPU for total in totals) or math.inf


def _load_adapter(model: Any, base: Base, spec: RunSpec, adapter: Path) -> Any:
    if not (spec.recipe.lora.experts and getattr(model, "is_loaded_in_4bit", False)):
        return PeftModel.from_pretrained(model, adapter)
    # PEFT loads the adapters of 4-bit experts wrongly, so their weights are copied by hand.
    adapted, saved = add_adapters(model, base, spec.recipe), load_file(adapter / WEIGHTS)
    for name, weight in adapter_weights(adapted).items():
        # The adapter that the run started from may have fewer embedding rows.
        if name in saved and saved[name].shape == weight.shape:
            weight.data.copy_(saved[name])
    for module in adapted.modules():
        module.cast_input_dtype_enabled = True  # PEFT must cast each input itself, since no autocast is active.
    return adapted
