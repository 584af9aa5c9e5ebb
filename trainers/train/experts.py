"""Send each token of Llama 4 to its chosen experts only. transformers sends it to all, and multiplies most by zero."""

from types import MethodType
from typing import Any

import torch
from transformers.integrations.moe import _grouped_mm


def route_sparsely(lm: Any) -> None:
    """Sends each token of Llama 4 only to its chosen experts. transformers sends it to all, and zeroes most results."""
    for module in lm.modules():
        if type(module).__name__ == "Llama4TextMoe":
            module.forward = MethodType(_mixture, module)
            module.experts.forward = MethodType(_experts, module.experts)


def _mixture(block: Any, hidden: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Replaces the forward pass of Llama 4's mixture block.

    It sorts the tokens by expert, and then restores their order.
    """
    hidden = hidden.reshape(-1, block.hidden_dim)
    scores, logits = block.router(hidden)
    chosen = logits.topk(block.top_k).indices
    experts, order = chosen.flatten().sort(stable=True)
    ends = torch.searchsorted(
        experts, torch.arange(block.num_experts, device=hidden.device), right=True, out_int32=True
    )
    routed = block.experts(hidden[order // block.top_k] * scores.gather(1, chosen).flatten()[order, None], ends)
    return block.shared_expert(hidden) + routed[order.argsort()].unflatten(0, chosen.shape).sum(1), logits


def _experts(experts: Any, hidden: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    """Runs the experts on tokens that are sorted by expert. `ends` says where each expert's tokens end."""
    gate, up = _grouped_mm(hidden, experts.gate_up_proj, ends).chunk(2, dim=-1)
    output: torch.Tensor = _grouped_mm(up * experts.act_fn(gate), experts.down_proj, ends)
    return output.to(hidden.dtype)
