"""Stands in for the GPU's variable-length FlashAttention with PyTorch's own FlashAttention kernels for the CPU.

Everything above `aten::_flash_attention_forward` and `_backward` is the real code.
"""

import torch

aten = torch.ops.aten


def _dense(tensor, heads):
    return tensor.repeat_interleave(heads // tensor.shape[1], 1).transpose(0, 1)[None]


def _mask(query, bounds, left, right):
    positions = torch.arange(len(query))
    example, distance = torch.searchsorted(bounds, positions, right=True), positions[:, None] - positions
    allowed = (example[:, None] == example) & (distance >= -right) & (distance <= (len(query) if left < 0 else left))
    return torch.zeros(allowed.shape, dtype=query.dtype).masked_fill(~allowed, -torch.inf)


def install(monkeypatch):
    calls = []

    def forward(query, key, value, bounds, *_, scale, window_size_left, window_size_right, **__):
        calls.append(len(query))
        mask = _mask(query, bounds, window_size_left, window_size_right)
        output, log_sums = aten._scaled_dot_product_flash_attention_for_cpu(
            *(_dense(tensor, query.shape[1]) for tensor in (query, key, value)), attn_mask=mask, scale=scale
        )
        return output[0].transpose(0, 1).contiguous(), log_sums[0].contiguous(), None, None, None

    def backward(gradient, query, key, value, output, log_sums, bounds, *_, scale, window_size_left, window_size_right):
        gradients = aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *(_dense(tensor, query.shape[1]) for tensor in (gradient, query, key, value, output)),
            *(log_sums[None], 0.0, False),
            attn_mask=_mask(query, bounds, window_size_left, window_size_right),
            scale=scale,
        )
        return tuple(
            dense[0].transpose(0, 1).unflatten(1, (tensor.shape[1], -1)).sum(2)
            for dense, tensor in zip(gradients, (query, key, value), strict=True)
        )

    monkeypatch.setattr(aten, "_flash_attention_forward", forward)
    monkeypatch.setattr(aten, "_flash_attention_backward", backward)
    return calls
