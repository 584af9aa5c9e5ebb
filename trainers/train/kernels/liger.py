"""Puts Liger's fused kernels in place of a model's norms, gated activations and rotary embeddings.

There is no list of supported models. Each kind of module is compared with each kernel, forwards and backwards, and gets
the kernel that agrees with it. So an unusual architecture, or a machine on which Triton fails, keeps the plain code.
"""

import copy
import inspect
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from types import MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import nn

from trainers.train.kernels.agreement import kernels_agree, seeded_tensors

Kernel = Callable[..., Any]
_ROTARY = "apply_rotary_pos_emb"
_TOKENS, _WIDTH = 5, 64


class Kernels(NamedTuple):
    """The fused kernels to choose from. Each takes the arguments of Liger's function for the same job."""

    norm: Kernel
    products: tuple[Kernel, ...]  # Each multiplies an activation of its first argument by its second.
    rotary: Kernel


def liger_kernels() -> Kernels:
    from liger_kernel import ops

    products = ops.LigerSiLUMulFunction.apply, ops.LigerGELUMulFunction.apply
    return Kernels(ops.LigerRMSNormFunction.apply, products, ops.LigerRopeFunction.apply)


def use_liger(lm: nn.Module, device: torch.device, dtype: torch.dtype) -> list[str]:
    """Uses Liger's kernels where they apply. If they fail on this machine, it returns a warning for the user."""
    try:
        fuse(lm, liger_kernels(), device, dtype)
    except Exception as error:  # Triton and its compiler fail in many ways, and none need stop training.
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        return [f"Training with plain kernels, since Liger's do not work here ({cause:.200})."]
    return []


def fuse(lm: nn.Module, kernels: Kernels, device: torch.device, dtype: torch.dtype) -> Counter[str]:
    """Returns how many replacements of each kind it made. If a kernel raises, the model is left unchanged."""
    draw = partial(seeded_tensors, device, dtype)
    chosen: dict[object, Kernel | None] = {}
    changes: list[tuple[str, object, str, Kernel]] = []
    for module in lm.modules():
        if kind := "norm" if _is_norm(module) else "activation" if _is_gated(module) else None:
            if (key := _behaviour_key(module)) not in chosen:
                chosen[key] = (_choose_norm if kind == "norm" else _choose_product)(module, kernels, draw)
            if forward := chosen[key]:
                changes.append((kind, module, "forward", MethodType(forward, module)))
    for source in _defining_modules(lm):
        if plain := getattr(source, _ROTARY, None):
            fused = _Rotary(plain.plain if isinstance(plain, _Rotary) else plain, kernels.rotary, device)
            changes += [("rotary", source, _ROTARY, fused)] if fused.agrees(draw) else []
    for _, owner, name, replacement in changes:
        setattr(owner, name, replacement)
    return Counter(kind for kind, *_ in changes)


@contextmanager
def plain_rotary(lm: nn.Module) -> Iterator[None]:
    """Restores the plain rotary function for a while, so that a model can be compared with a fused copy."""
    replaced = {
        source: fused
        for source in _defining_modules(lm)
        if isinstance(fused := getattr(source, _ROTARY, None), _Rotary)
    }
    for source, fused in replaced.items():
        setattr(source, _ROTARY, fused.plain)
    try:
        yield
    finally:
        for source, fused in replaced.items():
            setattr(source, _ROTARY, fused)


def _defining_modules(lm: nn.Module) -> set[ModuleType]:
    """Returns the Python modules that define the classes of the model's layers."""
    return {sys.modules[type(module).__module__] for module in lm.modules()}


def _behaviour_key(module: nn.Module) -> tuple[object, ...]:
    """Returns a key that is equal for modules that behave alike."""
    scalars = [(name, value) for name, value in vars(module).items() if isinstance(value, bool | float | str | None)]
    return type(module), type(getattr(module, "act_fn", None)), getattr(_weight(module), "dtype", None), *scalars


def _weight(module: nn.Module) -> Any:
    return module._parameters.get("weight")


def _takes_one_tensor(module: nn.Module) -> bool:
    return "forward" not in vars(module) and len(inspect.signature(module.forward).parameters) == 1


def _is_norm(module: nn.Module) -> bool:
    # The module must have no further settings, such as groups, which the small trial inputs would not reveal.
    extra_attributes = vars(module).keys() - vars(nn.Module()).keys() - {"eps", "variance_epsilon", "with_scale"}
    is_simple = list(module._parameters) == ["weight"] and not any(
        name[0] != "_" and not name.startswith("ds_") for name in extra_attributes
    )
    return type(module).__name__.endswith("RMSNorm") and is_simple and _takes_one_tensor(module)


def _is_gated(module: nn.Module) -> bool:
    # A limit on the activation would not show in a trial with small values.
    has_numbers = any(isinstance(value, float) and value for value in vars(module).values())
    has_gated_parts = set(module._modules) == {"gate_proj", "up_proj", "down_proj", "act_fn"}
    return has_gated_parts and not (has_numbers or module._parameters) and _takes_one_tensor(module)


def _norm(kernel: Kernel, offset: float, casting: str, module: Any, hidden: torch.Tensor) -> Any:
    weight, width = module.weight, hidden.shape[-1]
    # Under autocast a head's norm meets an fp32 weight, for which the kernel would give another precision.
    if hidden.dtype != weight.dtype or weight.shape != (width,) or not hidden.numel():
        return type(module).forward(module, hidden)
    eps = module.eps if hasattr(module, "eps") else module.variance_epsilon
    # False turns off Liger's in-place mode, which would corrupt the residual's gradient.
    return kernel(hidden, weight, eps, offset, casting, False)


def _gated(kernel: Kernel, module: Any, hidden: torch.Tensor) -> Any:
    gate, up = module.gate_proj(hidden), module.up_proj(hidden)
    fits = gate.dtype == up.dtype and gate.numel()
    return module.down_proj(kernel(gate, up) if fits else module.act_fn(gate) * up)


def _choose_norm(module: nn.Module, kernels: Kernels, draw: Kernel) -> Kernel | None:
    def run(forward: Kernel, hidden: torch.Tensor, weight: torch.Tensor) -> Any:
        return forward(_stand_in(module, _parameters={"weight": weight}), hidden)

    variants = (partial(_norm, kernels.norm, *variant) for variant in ((0.0, "llama"), (1.0, "gemma")))
    return _first_agreeing(module, variants, run, draw((1, _TOKENS, _WIDTH), (_WIDTH,)))


def _choose_product(module: Any, kernels: Kernels, draw: Kernel) -> Kernel | None:
    def run(forward: Kernel, gate: torch.Tensor, up: torch.Tensor) -> Any:
        # Negative values are where activations differ most.
        parts = {"gate_proj": lambda _: gate - 2, "up_proj": lambda _: up + 0, "down_proj": torch.clone}
        return forward(_stand_in(module, _modules=parts | {"act_fn": module.act_fn.forward}), gate)

    variants = (partial(_gated, product) for product in kernels.products)
    return _first_agreeing(module, variants, run, draw(*[(1, _TOKENS, _WIDTH)] * 2))


def _stand_in(module: nn.Module, **parts: object) -> nn.Module:
    """Returns a shallow copy of the module with small trial parts, since ZeRO-3 may have sharded the real parts."""
    other = copy.copy(module)
    vars(other).update(parts)
    return other


def _first_agreeing(
    module: nn.Module, variants: Iterable[Kernel], run: Kernel, inputs: list[torch.Tensor]
) -> Kernel | None:
    """Returns the first variant that agrees with the module's own forward pass, or None."""
    return next(
        (
            variant
            for variant in variants
            if kernels_agree(partial(run, type(module).forward), partial(run, variant), inputs)
        ),
        None,
    )


class _Rotary:
    """Replaces the rotary function that all models of an architecture share.

    It falls back to the plain function where the kernel does not apply, as when an export is checked on the CPU.
    """

    def __init__(self, plain: Kernel, kernel: Kernel, device: torch.device) -> None:
        self.plain, self._kernel, self._device = plain, kernel, device

    def __call__(self, *tensors: Any, **options: Any) -> Any:
        if options or len(tensors) != 4 or not self._fits(*tensors):
            return self.plain(*tensors, **options)
        query, key, cos, sin = tensors
        # The kernel overwrites its inputs without telling autograd.
        return self._kernel(query.clone(), key.clone(), cos, sin)

    def _fits(self, query: torch.Tensor, key: torch.Tensor, cos: torch.Tensor, _: torch.Tensor) -> bool:
        whole_heads = query.ndim == 4 and cos.shape == (len(query), *query.shape[2:]) == (len(key), *key.shape[2:])
        return whole_heads and query.device == self._device and query.dtype == key.dtype and not cos.requires_grad

    def agrees(self, draw: Kernel) -> bool:
        angles, *inputs = draw((1, _TOKENS, _WIDTH // 2), (1, 4, _TOKENS, _WIDTH), (1, 2, _TOKENS, _WIDTH))
        cos_sin = angles.repeat(1, 1, 2).cos(), angles.repeat(1, 1, 2).sin()
        return kernels_agree(
            lambda *query_key: self.plain(*query_key, *cos_sin), lambda *query_key: self(*query_key, *cos_sin), inputs
        )
