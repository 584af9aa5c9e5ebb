"""Uses the optional kernels of recurrent layers only on a GPU, and keeps them within each example of a packed row.

transformers would use such a kernel wherever its package is installed, even when an export is checked on the CPU.
"""

import inspect
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from trainers.train.kernels.attention import Spans

Kernel = Callable[..., Any]


def route_kernels(model: nn.Module) -> None:
    """Wraps each optional kernel in `_Routed`. They are functions in the Python modules that define the layers."""
    for module in {sys.modules[type(layer).__module__] for layer in model.modules()}:
        for name, value in list(vars(module).items()):
            is_wrapper = inspect.isfunction(value) and "is_new_implementation" in value.__code__.co_freevars
            if is_wrapper:
                setattr(module, name, _Routed(value, _WITHIN_EXAMPLES.get(name)))


class _Routed:
    """Calls the fast kernel for 16-bit tensors on a GPU, and the plain PyTorch function otherwise."""

    def __init__(self, wrapper: Kernel, within_examples: Kernel | None) -> None:
        self._fast = wrapper if inspect.getclosurevars(wrapper).nonlocals["is_new_implementation"] else None
        self._plain, self._within_examples = inspect.unwrap(wrapper), within_examples
        self._plain_takes = inspect.signature(self._plain).parameters

    def __call__(self, *tensors: Any, spans: Spans | None = None, **options: Any) -> Any:
        first = next(argument for argument in (*tensors, *options.values()) if isinstance(argument, torch.Tensor))
        fast = self._fast if first.is_cuda and first.dtype != torch.float32 else None
        if not fast:
            options = {name: value for name, value in options.items() if name in self._plain_takes}
        if spans and self._within_examples:
            return self._within_examples(fast or self._plain, bool(fast), spans, *tensors, **options)
        return (fast or self._plain)(*tensors, **options)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _convolve(
    kernel: Kernel, _: bool, spans: Spans, values: torch.Tensor, weight: Any, bias: Any = None, **options: Any
) -> Any:
    """Runs a causal convolution on [1, channels, tokens]. Zeros between the examples keep a filter within each."""
    context = spans.context
    values = context.split_by_head(values.squeeze(0).T).T.unsqueeze(0)  # Each channel has a filter of its own.
    weight, bias = context.own(weight), None if bias is None else context.own(bias)
    gap, tokens = weight.shape[-1] - 1, values.shape[-1]
    positions = torch.arange(tokens, device=values.device) + gap * spans.example_of_token
    padded = values.new_zeros(1, values.shape[1], tokens + gap * (len(spans.lengths) - 1))
    padded[..., positions] = values
    output = kernel(padded, weight, bias, **options)[..., positions]
    return context.split_by_token(output.squeeze(0).T).T.unsqueeze(0)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _delta_rule(
    kernel: Kernel,
    fast: bool,
    spans: Spans,
    *tensors: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    **options: Any,
) -> Any:
    """Runs the gated delta rule of linear attention on [1, tokens, heads, ...], for each example separately."""
    *inputs, g, beta = (spans.context.split_by_head(tensor.squeeze(0)).unsqueeze(0) for tensor in (*tensors, g, beta))
    if fast:
        output = kernel(*inputs, g=g, beta=beta, **options | {"cu_seqlens": spans.bounds.long()})[0]
    else:
        # The plain function is checkpointed, since it would keep some twenty times the activations of the kernel.
        run = partial(checkpoint, partial(kernel, **options), use_reentrant=False)
        examples = zip(*(torch.split(tensor, list(spans.lengths), 1) for tensor in (*inputs, g, beta)), strict=True)
        output = torch.cat([run(*example)[0] for example in examples], 1)
    return spans.context.split_by_token(output.squeeze(0)).unsqueeze(0), None


_WITHIN_EXAMPLES: dict[str, Kernel] = {"causal_conv1d_fn": _convolve, "torch_chunk_gated_delta_rule": _delta_rule}
