"""The engine for DeepSpeed's ZeRO-2 and ZeRO-3, which exposes each rank's state by parameter name and range.

DeepSpeed's own checkpoints load only on the rank count that wrote them. Ranges load on any count and any stage.
"""

import importlib
import logging
import math
import os
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
import transformers.integrations.deepspeed
from accelerate import Accelerator, DeepSpeedPlugin
from peft.tuners.lora.layer import ParamWrapper
from peft.utils.integrations import gather_params_ctx
from transformers import PreTrainedModel
from transformers.initialization import guard_torch_init_functions

from orchestrator.messages.errors import require_extra
from orchestrator.models.footprint import ZERO_BUCKET, ZERO_MAX_LIVE_PARAMS
from orchestrator.recipe.schema import Recipe
from orchestrator.runs.parallel_layout import ParallelLayout
from orchestrator.runs.records.offers import ExecutionConfig
from trainers.checkpoint.buffer import cores_per_rank
from trainers.train.batches import MicroBatch
from trainers.train.hardware import Hardware
from trainers.train.modeling.build import trained_parameters, untied_embeddings
from trainers.train.modeling.loss import NextTokenLoss
from trainers.train.modeling.parts import feed_forward_blocks, whole_shape
from trainers.train.optimizer.adamw import make_adamw
from trainers.train.optimizer.state import Shard
from trainers.train.parallel.engine import FIRST_LOSS_SCALE_POWER, LOSS_SCALE_WINDOW, Engine, OptimizerCounters


def deepspeed_settings(
    recipe: Recipe, execution: ExecutionConfig, hardware: Hardware, parameters: int
) -> dict[str, Any]:
    layout, on_gpu = ParallelLayout.of(execution, hardware.ranks), hardware.device.type == "cuda"
    bucket = min(ZERO_BUCKET, parameters)  # Buckets are allocated whole, however small the model.
    zero: dict[str, Any] = {"stage": layout.zero_stage, "overlap_comm": on_gpu, "reduce_bucket_size": bucket}
    if layout.shards_parameters:
        zero |= {
            "stage3_prefetch_bucket_size": bucket,
            "stage3_max_live_parameters": ZERO_MAX_LIVE_PARAMS,
            "stage3_max_reuse_distance": ZERO_MAX_LIVE_PARAMS,
            "sub_group_size": ZERO_BUCKET,  # This bounds the fp32 copy of the gradients during a step.
        }
    if layout.offloads_optimizer:
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": on_gpu}
    return {
        "zero_optimization": zero,
        # PyTorch's fused AdamW runs on the CPU too, and DeepSpeed's would be compiled on every new machine.
        "zero_force_ds_cpu_optimizer": False,
        "zero_allow_untested_optimizer": True,
        # The loop decides how many passes make a step and weighs them, so these sizes only have to agree.
        "managed_gradient_accumulation": False,
        "gradient_accumulation_steps": 1,
        "train_micro_batch_size_per_gpu": 1,
        "train_batch_size": layout.ranks,
        "gradient_clipping": recipe.train.max_grad_norm,
        "bf16": {"enabled": execution.precision in ("bf16", "fp8")},
        "fp16": {
            "enabled": execution.precision == "fp16",
            "initial_scale_power": FIRST_LOSS_SCALE_POWER,
            "loss_scale_window": LOSS_SCALE_WINDOW,
            "hysteresis": 1,
        },
    }


def start_deepspeed(recipe: Recipe, execution: ExecutionConfig, hardware: Hardware, parameters: int) -> Accelerator:
    """Sets DeepSpeed up. Call it before building the model, which transformers then shards under ZeRO-3."""
    require_extra("train", "deepspeed", "ZeRO")
    layout = ParallelLayout.of(execution, hardware.ranks)
    for name, value in (("RANK", hardware.rank), ("WORLD_SIZE", hardware.ranks), ("LOCAL_RANK", 0)):
        os.environ.setdefault(name, str(value))
    os.environ.setdefault("DS_ACCELERATOR", hardware.device.type)
    if (
        layout.offloads_optimizer and hardware.device.type == "cuda"
    ):  # torchrun's default of one thread would make the optimizer step on the CPU very slow.
        torch.set_num_threads(max(1, cores_per_rank()))
    import deepspeed

    deepspeed.utils.logger.setLevel(logging.ERROR)
    # The module is imported by name, since the attribute `deepspeed.comm.torch` is torch itself.
    backend: Any = importlib.import_module("deepspeed.comm.torch")
    # On a CPU, DeepSpeed would compile a shared-memory all-reduce for over a minute, and a kill leaves that locked.
    backend.build_shm_op = lambda: None
    vars(transformers.integrations.deepspeed).update(initialize_weights_zero3=_initialise)
    settings = deepspeed_settings(recipe, execution, hardware, parameters)
    return Accelerator(
        deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=settings, zero3_init_flag=layout.shards_parameters)
    )


def _initialise(module: Any, initialiser: Any = None) -> None:
    """Initialises a sharded model's random weights, a layer at a time.

    transformers does not gather a module's children, so an initialiser that sets their weights fails (SigLIP) or has no
    effect (GPT-2).
    """
    initialiser = module._initialize_weights if isinstance(module, PreTrainedModel) else initialiser
    has_layers = any(isinstance(part, PreTrainedModel | torch.nn.ModuleList) for part in module.modules())
    for child in module.children() if has_layers else ():
        _initialise(child, initialiser)
    gathered = gather_params_ctx(list(module.parameters(recurse=not has_layers)))
    with torch.no_grad(), guard_torch_init_functions(), gathered:
        initialiser(module) if has_layers else module.apply(initialiser)


def _gather_as_units(model: NextTokenLoss, execution: ExecutionConfig) -> None:
    """Makes ZeRO-3 gather some modules with all their children, once in a pass.

    Adapted experts read their children's weights without calling them. A tiled MLP calls its children once for each
    tile, and the ranks may have unequal numbers of tiles.
    """
    from deepspeed.utils import set_z3_leaf_module

    adapted_experts = [module for module in model.modules() if isinstance(module, ParamWrapper)]
    for module in adapted_experts + (feed_forward_blocks(model.lm) if execution.tiled_mlp else []):
        set_z3_leaf_module(module, True)


class ZeroEngine(Engine):
    def __init__(
        self,
        model: NextTokenLoss,
        recipe: Recipe,
        accelerator: Accelerator,
        execution: ExecutionConfig,
        hardware: Hardware,
    ) -> None:
        self.model, layout = model, ParallelLayout.of(execution, hardware.ranks)
        self._layout, self._hardware = layout, hardware
        self._parameters = trained_parameters(model)
        self.optimizer_state = make_adamw(self._parameters.values(), recipe)
        _gather_as_units(model, execution)
        self._engine, _ = accelerator.prepare(model, self.optimizer)
        self._zero = self._engine.optimizer
        flat_tensors = (
            self._zero.fp32_partitioned_groups_flat
            if layout.shards_parameters
            else self._zero.single_partition_of_fp32_groups
        )
        self._shards = list(filter(None, map(self._find_shard, self._parameters)))
        self.optimizer_state.allocate(flat_tensors, self._shards, untied_embeddings(model))
        self._updates = 0

    def _find_shard(self, name: str) -> Shard | None:
        """Returns this rank's shard of a parameter, or None if it holds no part of it."""
        parameter: Any = self._parameters[name]
        if self._layout.shards_parameters:
            group, start, size = self._zero.grad_position[self._zero.get_param_id(parameter)]
            flat = self._zero.fp32_partitioned_groups_flat[group]
            offset = size * self._hardware.rank
            size = min(size, parameter.ds_numel - offset)  # The last ranks' shards end in padding.
        elif mapping := parameter._hp_mapping:
            flat, fragment = (
                self._zero.single_partition_of_fp32_groups[mapping.param_group_index],
                mapping.hp_fragment_address,
            )
            start, size, offset = fragment.start, fragment.numel, mapping.lp_fragment_address.start
        else:
            return None
        return Shard(name, whole_shape(parameter), flat, start, size, offset, "sharded") if size > 0 else None

    def forward(self, batch: MicroBatch) -> torch.Tensor:
        loss: torch.Tensor = self._engine(batch)
        return loss

    def accumulate(self, batch: MicroBatch, weight: float, *, last: bool) -> torch.Tensor:
        # `accelerator.backward` would also update the weights, before a checkpoint has finished copying them.
        loss = self.forward(batch)
        self._engine.backward(loss * weight)
        return loss.detach()

    def update(self) -> float:
        self._engine.step()
        if self._zero.overflow:
            return math.inf
        self._updates += 1
        return float(self._engine.get_global_grad_norm())

    def counters(self) -> OptimizerCounters:
        scaler = self._zero.loss_scaler
        if not scaler.dynamic:
            return OptimizerCounters(self._updates)
        return OptimizerCounters(
            self._updates, float(scaler.cur_scale), scaler.cur_iter - scaler.last_overflow_iter - 1
        )

    def after_restore(self, counters: OptimizerCounters) -> None:
        self._updates = counters.updates
        self.optimizer_state.after_restore(counters.updates)
        if counters.loss_scale and (scaler := self._zero.loss_scaler).dynamic:
            scaler.cur_scale = counters.loss_scale
            scaler.cur_iter, scaler.last_overflow_iter = counters.steps_since_overflow, -1
        # The forward pass reads low-precision copies of the weights. Unless they are refreshed here they stay as they
        # were built, and the run diverges with no sign of it in the restored state.
        if not self._layout.shards_parameters:
            self._zero.update_lp_params()
            return
        self._zero.checkpoint_event_prologue()
        for group in range(len(self._zero.fp32_partitioned_groups_flat)):
            self._zero._reassign_or_swap_out_partitioned_parameters(group)
        self._zero.checkpoint_event_epilogue()

    def whole_weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        shards = {shard.name: shard for shard in self._shards}
        for name, parameter in self._parameters.items():
            whole = torch.zeros(whole_shape(parameter), dtype=torch.float32, device=self._hardware.device)
            if shard := shards.get(name):
                whole.view(-1).narrow(0, shard.offset, shard.size).copy_(shard.view_in(shard.flat))
            dist.all_reduce(whole.view(torch.int32))  # The ranges are disjoint, and integer sums keep every bit.
            yield name, whole
