"""Rounds merged weights to 16 bits without losing a change that is smaller than their spacing."""

from dataclasses import dataclass

import torch
import xxhash

_MIN_SHARE_FOR_NEAREST = 0.98  # Rounding to the nearest value is used if it keeps this share of a tensor's change.
_PIECE_ELEMENTS = 1 << 22


@dataclass
class Rounding:
    """Rounds merged weights to 16 bits without losing a change that is smaller than the gap between 16-bit values.

    A tensor is rounded stochastically wherever rounding to the nearest value would undo its change.
    """

    seed: int = 0  # A seed above 0 marks a retry, in which every 16-bit tensor is rounded stochastically.
    is_stochastic: bool = False  # This is set once any tensor has been rounded stochastically.
    _kept: float = 0.0
    _total: float = 0.0

    @property
    def share(self) -> float:
        """The share of the change in all weights so far that has survived the rounding."""
        return self._kept / self._total if self._total else 1.0

    def apply(self, name: str, before: torch.Tensor, merged: torch.Tensor) -> torch.Tensor:
        """Rounds `merged`, which is in fp32 and may be overwritten, and returns it in the dtype of `before`.

        A GPU reads an fp32 export in bf16, so an fp32 tensor is rounded for bf16 if the base's values all fit bf16.
        """
        dtype_16_bit = torch.bfloat16 if before.dtype == torch.float32 else before.dtype
        pieces = list(
            zip(
                torch.split(before.flatten(), _PIECE_ELEMENTS),
                torch.split(merged.view(-1), _PIECE_ELEMENTS),
                strict=True,
            )
        )
        total = sum(float((new - old).square().sum()) for old, new in pieces)
        kept = sum(_kept_change(old, new, new.to(dtype_16_bit)) for old, new in pieces)
        if not all(torch.equal(old.to(dtype_16_bit).to(old.dtype), old) for old, _ in pieces):
            # The base's values lie anywhere between 16-bit values, so rounding to the nearest is already unbiased.
            kept = total
        elif kept < _MIN_SHARE_FOR_NEAREST * total or (self.seed and before.dtype == dtype_16_bit):
            generator = torch.Generator().manual_seed(xxhash.xxh32_intdigest(f"{self.seed} {name}".encode()))
            self.is_stochastic, kept = True, 0.0
            for old, new in pieces:
                rounded = _round_stochastically(new, dtype_16_bit, generator)
                kept += _kept_change(old, new, rounded)
                new.copy_(rounded)
        self._kept, self._total = self._kept + kept, self._total + total
        return merged.to(before.dtype)


def _kept_change(old: torch.Tensor, new: torch.Tensor, rounded: torch.Tensor) -> float:
    """Returns the dot product of the change after rounding with the exact change."""
    return float(((rounded.float() - old.to(rounded.dtype).float()) * (new - old)).sum())


def _round_stochastically(values: torch.Tensor, dtype: torch.dtype, generator: torch.Generator) -> torch.Tensor:
    """Rounds each value to one of its two neighbours in `dtype`, with probabilities that make the mean exact."""
    nearest = values.to(dtype)
    remainder = values - nearest.float()
    neighbour = torch.nextafter(nearest, torch.full_like(nearest, torch.inf).copysign(remainder).to(dtype))
    probability = remainder / (neighbour.float() - nearest.float())
    return torch.where(torch.rand(values.shape, generator=generator) < probability, neighbour, nearest)
