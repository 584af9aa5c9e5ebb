"""Runs the experts of a mixture without copying their weights, and on only the tokens that were routed to them.

PEFT adds an adapter to a copy of all of a layer's experts, and so takes the gradient of that whole copy. Here a token
passes through its expert's adapter as it would in a linear layer, which computes the same.
"""

from functools import partial
from typing import Any

import torch
from peft.tuners.lora.layer import ParamWrapper
from torch.nn.functional import pad
from torch.nn.utils.parametrize import is_parametrized
from torch.utils.checkpoint import checkpoint
from transformers.integrations.moe import _grouped_mm

from orchestrator.models.footprint import GROUPED_MULTIPLE

_LLAMA4_BLOCK, _LLAMA4_EXPERTS = "Llama4TextMoe", "Llama4TextExperts"


def route_sparsely(lm: Any, *, sharded: bool) -> None:
    """Replaces the experts' forward pass wherever transformers' or PEFT's would waste memory or work.

    Call it after adding the adapters. `sharded` says that ZeRO-3 will shard the weights.
    """
    for path, module in lm.named_modules():
        if type(module).__name__ == _LLAMA4_BLOCK:
            module.forward = partial(_llama4_block, module)
        elif path.endswith("experts"):
            experts = _Experts(module, sharded)
            if experts.is_llama4 or (experts.is_grouped and (experts.adapters or experts.has_transient_weights)):
                module.forward = experts.forward


def _llama4_block(block: Any, hidden: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Replaces the forward pass of Llama 4's mixture, which sends each token to all experts and zeroes most results."""
    hidden = hidden.reshape(-1, block.hidden_dim)
    scores, logits = block.router(hidden)
    chosen = logits.topk(block.top_k).indices
    return block.shared_expert(hidden) + block.experts(hidden, chosen, scores.gather(1, chosen)), logits


class _Experts:
    """One layer's experts, with the adapters that PEFT has wrapped around them."""

    def __init__(self, module: Any, sharded: bool) -> None:
        self.adapters: dict[str, Any] = {}  # The key is the name of the adapted weight.
        while isinstance(module, ParamWrapper):
            self.adapters[module.parameter_name], module = module, module.base_layer
        self._module = module
        self.is_llama4 = any(kind.__name__ == _LLAMA4_EXPERTS for kind in type(module).__mro__)
        # transformers gives `has_gate` to the classes whose experts its own grouped products can run.
        self.is_grouped = hasattr(module, "has_gate") and module.config._experts_implementation == "grouped_mm"
        self.has_transient_weights = sharded or is_parametrized(module)  # They are gathered or decoded for each use.
        self._inputs_first = self.is_llama4 or getattr(module, "is_transposed", False)

    def forward(self, hidden: torch.Tensor, chosen: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        """Takes [tokens, hidden], and each token's chosen experts and their scores as [tokens, experts per token]."""
        module = self._module
        ids, order = chosen.flatten().sort(stable=True)
        numbers = torch.arange(module.num_experts, device=ids.device)
        project = partial(self._project, ids=ids, ends=torch.searchsorted(ids, numbers, right=True, out_int32=True))
        rows, scores = hidden[order // chosen.shape[1]], scores.flatten()[order, None]
        if self.is_llama4:  # It applies the scores to the experts' inputs, where the others apply them to the outputs.
            gate, up = project("gate_up_proj", rows * scores).chunk(2, dim=-1)
            rows = project("down_proj", up * module.act_fn(gate))
        elif module.has_gate:
            rows = project("down_proj", module._apply_gate(project("gate_up_proj", rows))) * scores
        else:
            rows = project("down_proj", module.act_fn(project("up_proj", rows))) * scores
        return torch.unflatten(rows[order.argsort()], 0, chosen.shape).sum(1).to(hidden.dtype)

    def _project(self, name: str, rows: torch.Tensor, *, ids: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
        """Applies one matrix of each expert to rows that are sorted by expert. `ends` says where each one's end."""

        def multiply(rows: torch.Tensor) -> torch.Tensor:
            weight = getattr(self._module, name)
            product: torch.Tensor = _grouped_mm(rows, weight if self._inputs_first else weight.mT, ends)
            return product

        if self.has_transient_weights and torch.is_grad_enabled():
            # The backward pass then reads the weight anew, and none is kept. The product itself is not repeated.
            output: torch.Tensor = checkpoint(multiply, rows, use_reentrant=False, preserve_rng_state=False)
        else:
            output = multiply(rows)
        if getattr(self._module, "has_bias", False):
            output.add_(getattr(self._module, f"{name}_bias")[ids])
        if adapter := self.adapters.get(name):
            down, up = self._factors(adapter, output.dtype)
            output.add_(_grouped_mm(_grouped_mm(rows, down, ends), up, ends), alpha=adapter.scaling["default"])
        return output

    def _factors(self, adapter: Any, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns an adapter's two matrices as [experts, inputs, rank] and [experts, rank, outputs]."""
        experts, padding = adapter.num_experts, (0, 0, 0, -adapter.r["default"] % GROUPED_MULTIPLE)
        a = adapter.lora_A["default"].weight.unflatten(0, (experts, -1))
        b = adapter.lora_B["default"].weight.unflatten(1, (-1, experts)).permute(2, 1, 0)
        a, b = (factor.to(dtype, memory_format=torch.contiguous_format).contiguous() for factor in (a, b))
        a, b = (pad(a, padding), pad(b, padding)) if any(padding) else (a, b)
        # PEFT mistakes Llama 4's inputs for outputs, so that its B comes first.
        return (b.mT, a) if self.is_llama4 else (a.mT, b)
