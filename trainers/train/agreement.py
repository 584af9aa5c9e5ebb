"""Whether a fast kernel computes, on this machine, what the plain code does."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

_TOLERANCE = 0.03  # Of the norm. Rounding to bf16 gives under 0.01, and another formula far more.


def drawn(device: torch.device, dtype: torch.dtype, *shapes: tuple[int, ...]) -> list[torch.Tensor]:
    """The same on every machine, and without touching the run's random state."""
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes]


def agree(plain: Callable[..., Any], fast: Callable[..., Any], inputs: Sequence[torch.Tensor]) -> bool:
    """In their results and gradients. What `fast` raises is passed on; inputs that `plain` refuses give False."""
    try:
        expected = _results(plain, inputs)
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):
        return False
    found = _results(fast, inputs)
    return len(found) == len(expected) and all(map(_close, found, expected))


def _results(function: Callable[..., Any], inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    leaves = [each.clone().requires_grad_() for each in inputs]
    with torch.enable_grad():
        result = function(*leaves)
        outputs = [result] if isinstance(result, torch.Tensor) else list(result)
        values = [each.detach().clone() for each in outputs]  # Some kernels reuse their memory going backwards.
        slopes = drawn(values[0].device, values[0].dtype, *(tuple(each.shape) for each in values))
        return [*values, *torch.autograd.grad(outputs, leaves, slopes)]


def _close(found: torch.Tensor, expected: torch.Tensor) -> bool:
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return False
    return bool(torch.dist(found.float(), expected.float()) <= _TOLERANCE * torch.linalg.vector_norm(expected.float()))
