"""AdamW with its moments in 8 bits, on bitsandbytes' kernels.

A moment is held as 8-bit codes, with one scale for each block of a rank's shard. A checkpoint holds the codes by
parameter and range, like the weights, and each shard's scales under a name that includes the shard's range. So a
checkpoint loads exactly if the shards are the same. If they differ, the moments are decoded and rounded once more, as
happens in every step anyway.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch

from orchestrator.messages.errors import OrchError
from orchestrator.models.footprint import MOMENT_BLOCK
from trainers.checkpoint.index import TensorInfo
from trainers.checkpoint.state import Piece
from trainers.train.optimizer.state import MOMENTS, AdamWState, ParamGroups, Shard

_MIN_QUANTISED_ELEMENTS = 4096  # Smaller parameters, such as norms, keep fp32 moments.
# This is a whole number of blocks. The kernels count elements in 32 bits, which one of Gemma 4's tables exceeds.
_MAX_ELEMENTS_PER_CALL = 2**28
_SCALES = "_scales/"
_EPS = 1e-8
Range = tuple[int, int]


@cache
def _levels(moment: str, device: torch.device) -> torch.Tensor:
    """Returns the value that each 8-bit code stands for, as a fraction of its block's scale."""
    from bitsandbytes.functional import create_dynamic_map

    levels: torch.Tensor = create_dynamic_map(signed=moment == MOMENTS[0])
    return levels.to(device)


class _ShardMoments:
    """The two moments of one parameter shard, in 8 bits if `quantised` and otherwise in fp32."""

    def __init__(self, shard: Shard, quantised: bool) -> None:
        self.shard, self.quantised, self.device = shard, quantised, shard.flat.device
        self.range = (shard.offset, shard.offset + shard.size)
        dtype = torch.uint8 if quantised else torch.float32
        self.values = {moment: torch.zeros(shard.size, dtype=dtype, device=self.device) for moment in MOMENTS}
        self.expect([self.range] * quantised)

    def expect(self, ranges: Iterable[Range]) -> None:
        """Allocates scales for each of these element ranges that overlaps this shard."""
        self.scales = {
            (moment, (start, stop)): torch.zeros(math.ceil((stop - start) / MOMENT_BLOCK), device=self.device)
            for start, stop in ranges
            if start < self.range[1] and self.range[0] < stop
            for moment in MOMENTS
        }

    def pieces(self) -> list[Piece]:
        shard = self.shard
        return [shard.piece(f"{moment}/", values) for moment, values in self.values.items()] + [
            Piece(f"{moment}{_SCALES}{shard.name}@{start}-{stop}", scales, kind=shard.kind)
            for (moment, (start, stop)), scales in self.scales.items()
        ]

    def requantise(self) -> None:
        """Quantises the moments again in this shard's blocks, if they were saved with other shard boundaries."""
        if not self.quantised or all(saved_range == self.range for _, saved_range in self.scales):
            return
        from bitsandbytes.functional import quantize_blockwise

        saved_scales, (first, last) = self.scales, self.range
        self.expect([self.range])
        for moment, codes in self.values.items():
            levels = _levels(moment, self.device)
            decoded = levels.index_select(0, codes.int())
            for start, stop in (saved_range for name, saved_range in saved_scales if name == moment):
                low, high = max(start, first), min(stop, last)
                element_scales = saved_scales[moment, (start, stop)].repeat_interleave(MOMENT_BLOCK)
                decoded[low - first : high - first] *= element_scales[low - start : high - start]
            for part, blocks in self._parts():
                rounded, state = quantize_blockwise(decoded[part], levels, blocksize=MOMENT_BLOCK)
                codes[part].copy_(rounded)
                self.scales[moment, self.range][blocks].copy_(state.absmax)

    def update(self, group: Mapping[str, Any], step: int) -> None:
        from bitsandbytes.functional import optimizer_update_8bit_blockwise, optimizer_update_32bit

        shard, (beta1, beta2) = self.shard, group["betas"]
        assert shard.flat.grad is not None
        gradient, weights = shard.view_in(shard.flat.grad).reshape(-1), shard.view_in(shard.flat).view(-1)
        kernel = optimizer_update_8bit_blockwise if self.quantised else optimizer_update_32bit
        settings = {"beta1": beta1, "beta2": beta2, "beta3": 0.0, "alpha": 0.0, "eps": _EPS, "step": step}
        settings |= {"lr": group["lr"], "weight_decay": group["weight_decay"]}
        for part, blocks in self._parts():
            for number, moment in enumerate(MOMENTS, 1):
                settings[f"state{number}"] = self.values[moment][part]
                if self.quantised:
                    settings[f"qmap{number}"] = _levels(moment, self.device)
                    settings[f"absmax{number}"] = self.scales[moment, self.range][blocks]
            kernel("adam", gradient[part], weights[part], **settings)

    def _parts(self) -> Iterator[tuple[slice, slice]]:
        """Yields a slice of the elements and a slice of their blocks for each call to a kernel."""
        for start in range(0, self.shard.size, _MAX_ELEMENTS_PER_CALL):
            stop = start + _MAX_ELEMENTS_PER_CALL
            yield slice(start, stop), slice(start // MOMENT_BLOCK, stop // MOMENT_BLOCK)


class _AdamW8bit(torch.optim.Optimizer):
    """Keeps a step count for each flat tensor, since ZeRO calls `step` for one of them at a time."""

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for flat in group["params"]:
                state = self.state[flat]
                state["step"] += 1
                for shard_state in state["shards"]:
                    shard_state.update(group, state["step"])


class AdamWState8bit(AdamWState):
    """AdamW's state with 8-bit moments. Small parameters and embedding tables keep fp32 moments."""

    def __init__(self, groups: ParamGroups, betas: tuple[float, float]) -> None:
        if find_spec("bitsandbytes") is None:
            raise OrchError("adamw8bit needs bitsandbytes, which is not installed here. Use train.optimizer: adamw.")
        self.optimizer = _AdamW8bit(groups, {"lr": 0.0, "betas": betas})

    def allocate(self, flat_tensors: Iterable[torch.Tensor], shards: Sequence[Shard], tables: set[str]) -> None:
        # In a table, a rare token's second moment would round to zero beside a common token's, giving huge updates.
        self._states = [
            _ShardMoments(shard, math.prod(shard.shape) >= _MIN_QUANTISED_ELEMENTS and shard.name not in tables)
            for shard in shards
        ]
        for flat in flat_tensors:
            self.optimizer.state[flat] = {"step": 0, "shards": []}
        for state in self._states:
            self.optimizer.state[state.shard.flat]["shards"].append(state)

    def pieces(self) -> list[Piece]:
        return [piece for state in self._states for piece in state.pieces()]

    def expect(self, saved: Mapping[str, TensorInfo]) -> None:
        ranges: dict[str, list[Range]] = defaultdict(list)
        for name in (
            name.removeprefix(MOMENTS[0] + _SCALES) for name in saved if name.startswith(MOMENTS[0] + _SCALES)
        ):
            parameter, _, bounds = name.rpartition("@")
            start, stop = map(int, bounds.split("-"))
            ranges[parameter].append((start, stop))
        for state in self._states:
            state.expect(ranges[state.shard.name])

    def after_restore(self, updates: int) -> None:
        for state in self._states:
            state.requantise()
        for flat_state in self.optimizer.state.values():
            flat_state["step"] = updates
