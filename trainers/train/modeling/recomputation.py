"""Trades time for memory: it recomputes layers, keeps their inputs in host RAM, and runs MLPs in tiles of tokens."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from orchestrator.models.footprint import FP8_MULTIPLE, MLP_TILES, PINNED_BLOCK_BYTES
from trainers.train.modeling.parts import feed_forward_blocks


def checkpoint_layers(lm: Any, *, offload: bool) -> None:
    """Makes each layer keep only its input, and recompute the rest. With `offload`, the input waits in host RAM."""
    recompute = partial(_checkpoint_in_host_ram if offload else checkpoint, use_reentrant=False)
    lm._set_gradient_checkpointing(enable=True, gradient_checkpointing_func=recompute)


def _checkpoint_in_host_ram(layer: Callable[..., Any], *inputs: Any, **options: Any) -> Any:
    with saved_tensors_hooks(_to_host, _to_device):
        return checkpoint(layer, *inputs, **options)


class _Offloaded(NamedTuple):
    blocks: list[torch.Tensor]
    shape: torch.Size
    device: torch.device


def _to_host(tensor: torch.Tensor) -> _Offloaded:
    """Queues the copy behind the GPU's other work, so that the host never waits for it."""
    parts = torch.split(tensor.detach().flatten(), PINNED_BLOCK_BYTES // tensor.element_size())
    return _Offloaded([host_block(part).copy_(part, non_blocking=True) for part in parts], tensor.shape, tensor.device)


def host_block(part: torch.Tensor) -> torch.Tensor:
    """Returns uninitialised host memory for a flat tensor, pinned if that tensor is on a GPU."""
    return torch.empty(len(part), dtype=part.dtype, device="cpu", pin_memory=part.is_cuda)


def _to_device(saved: _Offloaded) -> torch.Tensor:
    tensor = torch.empty(saved.shape, dtype=saved.blocks[0].dtype, device=saved.device)
    for part, block in zip(torch.split(tensor.view(-1), len(saved.blocks[0])), saved.blocks, strict=True):
        part.copy_(block, non_blocking=True)
    return tensor


def tile_mlps(lm: Any) -> None:
    """Makes each MLP and each layer's experts hold the activations of only one tile of tokens at a time.

    DeepSpeed's `TiledMLP` would draw other dropout masks when it recomputes, and works with neither autocast nor DDP.
    """
    for block in feed_forward_blocks(lm):
        block.forward = partial(_in_tiles, block.forward)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _in_tiles(forward: Callable[..., torch.Tensor], *inputs: torch.Tensor) -> torch.Tensor:
    """Runs a function that treats each token by itself. The tokens are each tensor's last dimension but one."""
    # Tiles are rounded up in every precision to the multiple of tokens that fp8 needs.
    tokens = FP8_MULTIPLE * math.ceil(inputs[0].shape[-2] / MLP_TILES / FP8_MULTIPLE)
    tiles = zip(*(torch.split(tensor, tokens, -2) for tensor in inputs), strict=True)
    run = partial(checkpoint, forward, use_reentrant=False) if torch.is_grad_enabled() else forward
    return torch.cat([run(*tile) for tile in tiles], -2)
