"""Builds the model that a method trains: it loads, quantises, adds adapters and applies the execution config."""

from typing import Any

import torch
from transformers.modeling_layers import GradientCheckpointingLayer

from orchestrator.messages.errors import require_extra
from orchestrator.models.config import BNB_4BIT, DEQUANTISED_FORMATS, can_pack, quantisation
from orchestrator.models.footprint import FP8_MULTIPLE
from orchestrator.models.parts import includes_embeddings, is_vision
from orchestrator.recipe.schema import Recipe
from orchestrator.runs.parallel_layout import ParallelLayout
from orchestrator.runs.records.offers import ExecutionConfig
from trainers.train.hardware import DTYPES, Hardware, uses_flash
from trainers.train.images.pixels import Pixels
from trainers.train.images.tower import VisionTower, load_frozen_tower, remove_towers
from trainers.train.kernels.attention import PACKED_ATTENTION, flash_problem
from trainers.train.kernels.liger import use_liger
from trainers.train.modeling.adapters import add_adapters, exported_name, load_starting_adapter
from trainers.train.modeling.base import Base
from trainers.train.modeling.by_layer import load_by_layer
from trainers.train.modeling.experts import route_sparsely
from trainers.train.modeling.load_balance import LoadBalance
from trainers.train.modeling.loss import NextTokenLoss
from trainers.train.modeling.parts import tower_predicate
from trainers.train.modeling.quantised import PLAIN_LINEARS, load_in_4_bits
from trainers.train.modeling.recomputation import checkpoint_layers, tile_mlps
from trainers.train.modeling.token_rows import initialise_fresh_rows
from trainers.train.parallel.context import join_context_group


def build_model(base: Base, recipe: Recipe, execution: ExecutionConfig, hardware: Hardware) -> NextTokenLoss:
    """Returns the model with fp32 trained weights under autocast.

    Under DeepSpeed the weights are in the compute precision instead, and DeepSpeed keeps the fp32 copies.
    """
    compute, layout = DTYPES[execution.precision or "fp32"], ParallelLayout.of(execution, hardware.ranks)
    in_fp32, notes = not (recipe.training.adapter or layout.uses_deepspeed), []
    lm = load_base(base, layout, compute, hardware.device, quantised=recipe.training.quantised, trained_in_fp32=in_fp32)
    tower = _vision_tower(lm, base, layout, compute, hardware.device) if base.setup.has_images else None
    if base.row_sources and not (recipe.training.adapter and includes_embeddings(recipe.lora.targets)):
        initialise_fresh_rows(lm, base)
    if not recipe.training.adapter:
        # Even weights that the model's class freezes are trained, since a checkpoint holds only trained weights and
        # must replace the whole base.
        is_frozen = base.frozen_predicate(lm)
        for name, parameter in lm.named_parameters():
            parameter.requires_grad_(parameter.is_floating_point() and not is_frozen(name))
    if execution.precision == "fp8":
        _use_fp8(lm)
    if execution.activation_checkpointing and lm.supports_gradient_checkpointing:
        checkpoint_layers(lm, offload=execution.activation_offload)
    if recipe.training.adapter:
        torch.manual_seed(recipe.train.seed)
        lm = add_adapters(lm, base, recipe, fp32=not layout.uses_deepspeed)
        if base.adapter:
            load_starting_adapter(lm, base, recipe)
    route_sparsely(lm, sharded=layout.shards_parameters)
    if recipe.wants_fused_kernels and hardware.capability and compute != torch.float32:
        notes += use_liger(lm, hardware.device, compute)
    if execution.tiled_mlp:
        tile_mlps(lm)
    if recipe.train.compile and layout.shards_parameters:
        notes.append("train.compile has no effect under ZeRO-3, whose hooks break up every layer's graph.")
    elif recipe.train.compile:
        for layer in lm.modules():
            if isinstance(layer, GradientCheckpointingLayer):
                layer.compile(dynamic=True)  # The layers are alike, so one compilation serves them all.
    if not recipe.training.objective.imitates:
        _disable_dropout(lm)
    autocast = None if compute == torch.float32 or layout.uses_deepspeed else compute
    flash = uses_flash(recipe, execution, hardware)
    has_sinks = any(hasattr(module, "sinks") for module in lm.modules())
    is_on_trial = flash and recipe.train.attention == "auto"
    if is_on_trial and (problem := flash_problem(hardware.device, compute, with_sinks=has_sinks)):
        flash, notes = False, [*notes, f"Training with SDPA, since FlashAttention does not work here: {problem}"]
    balance = LoadBalance(lm) if base.setup.balances_experts else None
    context = join_context_group(layout, hardware.rank)
    model = NextTokenLoss(
        lm, autocast=autocast, flash=flash, notes=notes, balance=balance, context=context, tower=tower
    )
    return model.train()


def _vision_tower(
    lm: Any, base: Base, layout: ParallelLayout, compute: torch.dtype, device: torch.device
) -> VisionTower:
    assert base.setup.image_processor
    pixels = Pixels(base.setup.image_processor)
    if base.trains_vision:
        return VisionTower(lm.model, pixels, learns=True, in_step=layout.uses_deepspeed)
    remove_towers(lm)
    return VisionTower(load_frozen_tower(base, compute, device), pixels, learns=False, in_step=False)


def load_base(
    base: Base,
    layout: ParallelLayout,
    compute: torch.dtype,
    device: torch.device,
    *,
    quantised: bool,
    trained_in_fp32: bool,
) -> Any:
    """Returns the model as `NextTokenLoss` runs it, in whatever format its weights were saved."""
    options: dict[str, Any]
    options = {"attn_implementation": PACKED_ATTENTION} if can_pack(base.config().to_dict()) else base.exact_attention()
    saved_as = quantisation(base.settings) if base.weights else None
    if quantised or saved_as == BNB_4BIT:
        return load_in_4_bits(base, compute, device, options, sharded=layout.shards_parameters)
    dtype = torch.float32 if trained_in_fp32 else compute
    if saved_as in DEQUANTISED_FORMATS or (base.weights and layout.shards_parameters):
        return load_by_layer(base, dtype, device, options, sharded=layout.shards_parameters)
    if base.weights and device.type == "cuda":
        options["device_map"] = {"": device}  # This loads straight to the GPU, with no copy in host RAM.
    return base.load(dtype, device, **options)


def _disable_dropout(lm: Any) -> None:
    """Turns all dropout off, since its noise would count as a difference between answers, or between models."""
    for module in lm.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
        for name, value in list(vars(module).items()):
            if "dropout" in name and isinstance(value, float):
                setattr(module, name, 0.0)


def _use_fp8(lm: Any) -> None:
    require_extra("fp8", "torchao", "fp8")
    from torchao.float8 import convert_to_float8_training

    head, is_tower = lm.get_output_embeddings(), tower_predicate(lm)

    def converts(layer: Any, path: str) -> bool:
        # torchao would also replace subclasses that compute something else, such as Llama 4's router.
        is_plain = type(layer).__name__ in PLAIN_LINEARS and layer is not head and not is_tower(path)
        return is_plain and layer.in_features % FP8_MULTIPLE == layer.out_features % FP8_MULTIPLE == 0

    convert_to_float8_training(lm, module_filter_fn=converts)


def trained_parameters(model: NextTokenLoss) -> dict[str, torch.nn.Parameter]:
    """Returns the trained parameters by the names that they have in an export. A tied weight appears once."""
    return {exported_name(name): p for name, p in model.lm.named_parameters() if p.requires_grad}


def untied_embeddings(model: NextTokenLoss) -> set[str]:
    """Returns the names of the trained embedding tables that are not tied to the output layer."""
    tables = {id(module.weight) for module in model.modules() if isinstance(module, torch.nn.Embedding)}
    tables.discard(id(model.lm.get_output_embeddings().weight))
    return {name for name, parameter in trained_parameters(model).items() if id(parameter) in tables}


def stored_buffers(model: NextTokenLoss) -> dict[str, torch.Tensor]:
    """Returns the buffers that are saved with a whole model's weights. An adapter has none."""
    if hasattr(model.lm, "peft_config"):
        return {}
    stored_names, is_tower = model.lm.state_dict().keys(), tower_predicate(model.lm)
    frozen = [name for name, p in model.lm.named_parameters() if is_tower(name) and not p.requires_grad]
    vision_is_frozen = any(map(is_vision, frozen))
    return {
        name: buffer
        for name, buffer in model.lm.named_buffers()
        if name in stored_names and not (is_tower(name) and (vision_is_frozen if is_vision(name) else frozen))
    }
