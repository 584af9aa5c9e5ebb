"""Checks whether a fast kernel computes the same as the plain PyTorch code on this machine."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

_TOLERANCE = 0.03  # This is relative to the norm. Rounding to bf16 gives under 0.01, and a wrong formula far more.


def seeded_tensors(device: torch.device, dtype: torch.dtype, *shapes: tuple[int, ...]) -> list[torch.Tensor]:
    """Returns random tensors that are the same on every machine, without touching the run's random state."""
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes]


def kernels_agree(plain: Callable[..., Any], fast: Callable[..., Any], inputs: Sequence[torch.Tensor]) -> bool:
    """Returns whether the two functions give nearly the same results and gradients.

    An exception from `fast` is passed on. Inputs that `plain` refuses give False.
    """
    try:
        expected = _results(plain, inputs)
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):
        return False
    actual = _results(fast, inputs)
    return len(actual) == len(expected) and all(map(_close, actual, expected))


def _results(function: Callable[..., Any], inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    leaves = [tensor.clone().requires_grad_() for tensor in inputs]
    with torch.enable_grad():
        result = function(*leaves)
        outputs = [result] if isinstance(result, torch.Tensor) else list(result)
        # The outputs are cloned, since some kernels overwrite them in the backward pass.
        values = [tensor.detach().clone() for tensor in outputs]
        output_gradients = seeded_tensors(
            values[0].device, values[0].dtype, *(tuple(tensor.shape) for tensor in values)
        )
        return [*values, *torch.autograd.grad(outputs, leaves, output_gradients)]


def _close(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    return bool(torch.dist(actual.float(), expected.float()) <= _TOLERANCE * torch.linalg.vector_norm(expected.float()))
