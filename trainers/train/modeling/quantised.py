"""Loads a base in 4 bits for QLoRA, whether or not its weights were saved so."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn
from transformers import BitsAndBytesConfig
from transformers.pytorch_utils import Conv1D

from orchestrator.messages.errors import OrchError
from orchestrator.models.config import BNB_4BIT, DEQUANTISED_FORMATS, quantisation, quantisation_settings
from orchestrator.models.support import is_multimodal
from trainers.train.modeling.base import Base
from trainers.train.modeling.by_layer import load_by_layer
from trainers.train.modeling.parts import expert_weights, path_of, tied_modules, tower_predicate
from trainers.train.modeling.stored_weights import StoredWeights

# This is a plain linear layer under another name, which transformers leaves in 16 bits.
_FALCON_LINEAR = "FalconLinear"
PLAIN_LINEARS = ("Linear", _FALCON_LINEAR)


def load_in_4_bits(
    base: Base,
    compute: torch.dtype,
    device: torch.device,
    options: dict[str, Any],
    *,
    sharded: bool,
    spread: bool = False,
) -> Any:
    """Loads the model in NF4, and shards it for ZeRO-3 if `sharded` is set.

    `spread` places the layers over all GPUs, but only where transformers does the loading.
    """
    if find_spec("bitsandbytes") is None:
        raise OrchError("QLoRA needs bitsandbytes, which is not installed here. Use --set method=lora.")
    nf4 = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=compute,
        bnb_4bit_quant_storage=compute if sharded else torch.uint8,  # ZeRO-3 gathers one dtype at a time.
    )
    # With no device map, transformers takes the current GPU, even for a model meant for the CPU. ZeRO-3 allows no map.
    load_options = options if sharded else options | {"device_map": "auto" if spread else {"": device}}
    with base.on_disk(compute) as saved:
        skeleton, saved_as = saved.skeleton(), quantisation(saved.settings)
        with_experts = base.setup.quantises_experts and bool(expert_weights(skeleton))
        if with_experts and sharded:
            raise OrchError("ZeRO-3 cannot shard the 4-bit experts that this run began with. Use train.zero_stage=0.")
        has_falcon_linears = base.freezes_towers and any(
            type(layer).__name__ == _FALCON_LINEAR for layer in skeleton.modules()
        )
        # transformers reads neither experts that bitsandbytes saved, nor older names of the modules that it left out.
        unreadable = saved_as == BNB_4BIT and (sharded or expert_weights(skeleton) or is_multimodal(saved.settings))
        # A run from the first release keeps transformers' choice of the layers to quantise.
        shards_by_layer = sharded and base.freezes_towers
        if saved_as in DEQUANTISED_FORMATS or with_experts or has_falcon_linears or unreadable or shards_by_layer:
            quantiser = partial(_quantiser, nf4, with_experts)
            lm = load_by_layer(saved, compute, device, options, sharded=sharded, quantiser=quantiser)
        elif saved_as == BNB_4BIT:
            lm = _with_compute_dtype(saved, compute).load(compute, device, **load_options)
        else:
            nf4.llm_int8_skip_modules = _unquantised_layers(skeleton) if base.freezes_towers else None
            lm = saved.load(compute, device, quantization_config=nf4, **load_options)
    for module in lm.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False  # An evaluation would repack the weights for inference only.
        if sharded and type(module).__name__ == "Linear4bit":
            module.forward = partial(_ShardedProduct.apply, module)
    return lm


class _ShardedProduct(torch.autograd.Function):
    """The forward pass of a frozen 4-bit layer, whose backward pass reads the weight when ZeRO-3 has gathered it again.

    bitsandbytes keeps the weight that the forward pass saw, so that each rank would come to hold the whole model.
    """

    @staticmethod
    def forward(ctx: Any, layer: Any, inputs: torch.Tensor) -> Any:
        ctx.layer = layer
        return type(layer).forward(layer, inputs)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        from bitsandbytes.functional import dequantize_4bit

        weight = ctx.layer.weight
        return None, gradient @ dequantize_4bit(weight.data.view(-1, 1), weight.quant_state).to(gradient.dtype)


def _with_compute_dtype(base: Base, compute: torch.dtype) -> Base:
    """Returns a base that was saved in 4 bits with its compute dtype replaced."""
    saved = quantisation_settings(base.settings)
    saved = saved | {"bnb_4bit_compute_dtype": str(compute).removeprefix("torch.")}
    return replace(base, settings=base.settings | {"quantization_config": saved})


def _unquantised_layers(lm: Any) -> list[str]:
    """Returns the paths of the linear layers that must not be quantised.

    They are the output, towers, routers, tied layers, and layers whose weight the model reads without calling them.
    """
    is_frozen, head = tower_predicate(lm), path_of(lm, lm.get_output_embeddings())
    tied = tied_modules(lm)
    mixers = tuple(name.removesuffix("A_log") for name, _ in lm.named_parameters() if name.endswith("A_log"))
    in_fp32 = [*lm._keep_in_fp32_modules, *lm._keep_in_fp32_modules_strict]
    return [
        path
        for path, module in lm.named_modules()
        if isinstance(module, nn.Linear)
        if path in (head, *tied)
        or is_frozen(path)
        or path.endswith((".gate", ".wg"))
        or any(part in path for part in (".router", ".indexer.", ".altup.", *in_fp32))
        or (path.startswith(mixers) and path.endswith(("dt_proj", "x_proj")))
    ]


def _quantiser(nf4: Any, with_experts: bool, lm: Any, stored: StoredWeights) -> Callable[[str], None]:
    """Returns a function that puts a loaded weight into 4 bits, if it is one of those that belong there."""
    unquantised, experts = set(_unquantised_layers(lm)), set(expert_weights(lm) if with_experts else ())
    if packed := stored.packed:  # Layers that were saved in 16 bits beside 4-bit layers were left so on purpose.
        unquantised |= {path for path, _ in lm.named_modules() if f"{path}.weight" not in packed}
    lm.is_loaded_in_4bit = True  # PEFT reads this flag to choose its kind of adapter layer.

    def quantise(name: str) -> None:
        path, _, leaf = name.rpartition(".")
        module = lm.get_submodule(path)
        is_linear = type(module).__name__ in PLAIN_LINEARS or isinstance(module, Conv1D)
        if name in experts:
            from bitsandbytes.nn.parametrize import replace_parameter_4bit

            module.get_parameter(leaf).data = module.get_parameter(leaf).data.contiguous()
            replace_parameter_4bit(module, leaf, compress_statistics=True, quant_type="nf4")
        elif is_linear and leaf == "weight" and path not in unquantised:
            lm.set_submodule(path, _linear_in_4_bits(module, nf4))

    return quantise


def _linear_in_4_bits(linear: Any, nf4: Any) -> nn.Module:
    from bitsandbytes.nn import Linear4bit, Params4bit

    matrix = linear.weight.data.T if isinstance(linear, Conv1D) else linear.weight.data
    outputs, inputs = matrix.shape
    settings = {"compress_statistics": True, "quant_type": "nf4", "quant_storage": nf4.bnb_4bit_quant_storage}
    quantised = Linear4bit(inputs, outputs, False, nf4.bnb_4bit_compute_dtype, device="meta", **settings)
    quantised.weight = Params4bit(matrix.contiguous(), False, module=quantised, **settings).to(matrix.device)
    quantised.bias = linear.bias
    return quantised  # type: ignore[no-any-return]
