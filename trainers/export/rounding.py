"""Round merged weights to 16 bits without losing a change that is smaller than their spacing."""

from dataclasses import dataclass

import torch
import xxhash

_ENOUGH = 0.98  # Of a tensor's change, kept by rounding to the nearest.
_PIECE = 1 << 22


@dataclass
class Rounding:
    """Rounds at random, up or down in proportion, wherever rounding to the nearest would undo the change."""

    seed: int = 0  # Any other is for another try, in which every 16-bit tensor is rounded at random.
    at_random: bool = False  # Whether any tensor has needed it.
    _kept: float = 0.0
    _whole: float = 0.0

    @property
    def share(self) -> float:
        """Returns how much of the change in all weights is still there in 16 bits."""
        return self._kept / self._whole if self._whole else 1.0

    def apply(self, name: str, before: torch.Tensor, merged: torch.Tensor) -> torch.Tensor:
        """Takes `merged` in fp32, overwrites it, and returns it in the type of `before`.

        A GPU reads an fp32 export in bf16, so that is the spacing wherever the base's own values have it.
        """
        narrow = torch.bfloat16 if before.dtype == torch.float32 else before.dtype
        pieces = list(zip(torch.split(before.flatten(), _PIECE), torch.split(merged.view(-1), _PIECE), strict=True))
        whole = sum(float((new - old).square().sum()) for old, new in pieces)
        kept = sum(_kept(old, new, new.to(narrow)) for old, new in pieces)
        if not all(torch.equal(old.to(narrow).to(old.dtype), old) for old, _ in pieces):
            kept = whole  # Values that lie anywhere between two of 16 bits round up and down in proportion already.
        elif kept < _ENOUGH * whole or (self.seed and before.dtype == narrow):
            generator = torch.Generator().manual_seed(xxhash.xxh32_intdigest(f"{self.seed} {name}".encode()))
            self.at_random, kept = True, 0.0
            for old, new in pieces:
                rounded = _at_random(new, narrow, generator)
                kept += _kept(old, new, rounded)
                new.copy_(rounded)
        self._kept, self._whole = self._kept + kept, self._whole + whole
        return merged.to(before.dtype)


def _kept(old: torch.Tensor, new: torch.Tensor, rounded: torch.Tensor) -> float:
    return float(((rounded.float() - old.to(rounded.dtype).float()) * (new - old)).sum())


def _at_random(values: torch.Tensor, dtype: torch.dtype, generator: torch.Generator) -> torch.Tensor:
    nearest = values.to(dtype)
    rest = values - nearest.float()
    other = torch.nextafter(nearest, torch.full_like(nearest, torch.inf).copysign(rest).to(dtype))
    chance = rest / (other.float() - nearest.float())
    return torch.where(torch.rand(values.shape, generator=generator) < chance, other, nearest)
