"""This process's device and its place among the ranks, and the settings that follow from them."""

import os
from dataclasses import dataclass
from datetime import timedelta

import numpy as np
import psutil
import torch
import torch.distributed as dist
from accelerate.utils import check_cuda_p2p_ib_support
from numpy.typing import NDArray

from orchestrator.messages.errors import OrchError
from orchestrator.recipe.schema import Precision, Recipe
from orchestrator.runs.parallel_layout import ParallelLayout
from orchestrator.runs.records.offers import ExecutionConfig
from orchestrator.runs.records.training_inputs import DEFAULT_SETUP, ModelSetup

DTYPES: dict[Precision, torch.dtype] = {
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp8": torch.bfloat16,  # Only the matrix products are narrower.
}
Capability = tuple[int, int]
AMPERE: Capability = (8, 0)
HOPPER: Capability = (9, 0)
_UNPLANNED_TOKENS_PER_PASS = 1024
# Ranks wait for each other through downloads and exports. It is the worker that detects a hang, and not this limit.
_COLLECTIVE_TIMEOUT = timedelta(hours=6)


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    rank: int = 0
    ranks: int = 1
    capability: Capability | None = None  # This is CUDA's compute capability, or None on a CPU.
    amd: bool = False

    def sum(self, value: torch.Tensor) -> torch.Tensor:
        """Sums the tensor over all ranks in place, and returns it."""
        if self.ranks > 1:
            dist.all_reduce(value)
        return value

    def any(self, condition: bool) -> bool:
        """Returns whether the condition holds on any rank. This is collective."""
        return bool(self.sum(torch.tensor(int(condition), device=self.device)))


def join_ranks(*, deterministic: bool, needs_group: bool) -> Hardware:
    """Picks this rank's device and joins the process group. DeepSpeed `needs_group` even for one rank."""
    rank, ranks = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
        _set_up_gpu(device, deterministic)
        hardware = Hardware(device, rank, ranks, torch.cuda.get_device_capability(device), bool(torch.version.hip))
    else:
        hardware = Hardware(torch.device("cpu"), rank, ranks)
    if (ranks > 1 or needs_group) and not dist.is_initialized():
        # These defaults apply to the groups that DeepSpeed makes, which would otherwise time out after ten minutes.
        vars(dist.distributed_c10d).update(
            default_pg_timeout=_COLLECTIVE_TIMEOUT, default_pg_nccl_timeout=_COLLECTIVE_TIMEOUT
        )
        dist.init_process_group(
            "nccl" if hardware.capability else "gloo",
            store=dist.HashStore() if ranks == 1 else None,  # type: ignore[attr-defined]
            rank=rank,
            world_size=ranks,
            timeout=_COLLECTIVE_TIMEOUT,
        )
    return hardware


def _set_up_gpu(device: torch.device, deterministic: bool) -> None:
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    # RTX 40 cards lack both features, and Accelerate refuses to start unless they are off.
    if not check_cuda_p2p_ib_support():
        os.environ.setdefault("NCCL_P2P_DISABLE", "1")
        os.environ.setdefault("NCCL_IB_DISABLE", "1")
    torch.cuda.set_device(device)
    # cuDNN's attention builds a plan for each new length, and nearly every example has one.
    torch.backends.cuda.enable_cudnn_sdp(False)


def on_device(array: NDArray[np.number], device: torch.device) -> torch.Tensor:
    """Copies an array to the device through pinned memory, so that the copy does not wait for the GPU."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def used_memory_mib() -> tuple[int, ...]:
    """Returns the MiB that this process holds in RAM and on each GPU.

    A change shows that loading is making progress.
    """
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)  # type: ignore[no-untyped-call]
    return tuple(size >> 20 for size in (psutil.Process().memory_info().rss, *map(torch.cuda.memory_allocated, gpus)))


def uses_flash(recipe: Recipe, execution: ExecutionConfig, hardware: Hardware) -> bool:
    is_supported = (hardware.capability or (0, 0)) >= AMPERE and execution.precision != "fp32" and not hardware.amd
    return is_supported if recipe.train.attention == "auto" else recipe.train.attention == "flash"


def default_precision(capability: Capability | None, setup: ModelSetup) -> Precision:
    if capability and capability >= AMPERE:
        return "bf16"
    return "fp16" if capability and not setup.overflows_fp16 else "fp32"


def resolve_execution(
    execution: ExecutionConfig, recipe: Recipe, hardware: Hardware, setup: ModelSetup = DEFAULT_SETUP
) -> ExecutionConfig:
    """Fills in the settings that the plan left open, and raises if this hardware cannot run them."""
    capability = hardware.capability
    default = default_precision(capability, setup)
    precision = execution.precision or recipe.train.precision or default
    device_name = "a CPU" if capability is None else "this GPU"
    if precision == "fp8" and recipe.training.quantised:
        raise OrchError("QLoRA's 4-bit layers cannot compute in fp8. Use --set train.precision=bf16.")
    if precision == "fp8" and (capability is None or capability < HOPPER or hardware.amd):
        raise OrchError(f"fp8 needs an NVIDIA H100 or later, not {device_name}. Use --set train.precision={default}.")
    if precision == "bf16" and capability and capability < AMPERE:
        raise OrchError(f"This GPU is too old for bf16. Use --set train.precision={default}.")
    if precision == "fp16" and ParallelLayout.of(execution).uses_deepspeed and capability is None:
        raise OrchError("ZeRO in fp16 needs a GPU. Use --set train.precision=fp32.")
    if recipe.train.attention == "flash" and (default != "bf16" or precision == "fp32"):
        raise OrchError(
            f"FlashAttention needs 16-bit precision on an Ampere GPU or later, not {precision} on {device_name}. "
            "Use --set train.attention=sdpa."
        )
    if hardware.ranks % execution.context_parallel:
        raise OrchError(
            f"train.context_parallel {execution.context_parallel} does not divide the {hardware.ranks} ranks here. "
            "Leave it out, or change their number."
        )
    default_size = min(recipe.batch_size * recipe.samples, max(1, _UNPLANNED_TOKENS_PER_PASS // recipe.sequence_tokens))
    micro_batch_size = execution.micro_batch_size or recipe.train.micro_batch_size or default_size
    return execution.replace(precision=precision, micro_batch_size=micro_batch_size)
