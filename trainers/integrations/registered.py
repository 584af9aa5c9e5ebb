"""The objects that a user registered with a Loop, as the checkpoint engine's state."""

import json
import random
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import numpy as np
import torch

from orchestrator.messages.errors import InputError, OrchError
from trainers.checkpoint.state import Piece, Restored, Saved, State
from trainers.integrations import trees
from trainers.runtime.ranks import Ranks

_SHARDED = ("DeepSpeedEngine", "FullyShardedDataParallel", "FSDPModule", "ZeroRedundancyOptimizer", "DTensor")
_MAX_VOLATILE_BYTES = 100_000  # Buffers are small. An EMA or a frozen model would be too large to clone.
_WRAPPERS = {"DistributedDataParallel": "module", "DataParallel": "module", "OptimizedModule": "_orig_mod"}


class HasStateDict(Protocol):
    def state_dict(self) -> Mapping[str, Any]: ...
    def load_state_dict(self, state: Any, /) -> object: ...


Stateful = HasStateDict | torch.Generator | dict[str, Any]


class Registered:
    """`shared` objects are the same on every rank. `per_rank` ones, and the random generators, are each rank's own."""

    def __init__(self, shared: Mapping[str, Stateful], per_rank: Mapping[str, Stateful]) -> None:
        self._shared = {name: _checked(name, thing) for name, thing in shared.items()}
        self._per_rank = {name: _checked(name, thing) for name, thing in per_rank.items()}
        self._ranks = Ranks()
        self._loaded: dict[str, torch.Tensor] = {}
        self.only_optimizers_change_it = False  # Of the last `state`, but for its volatile pieces.

    @property
    def optimizers(self) -> list[torch.optim.Optimizer]:
        """Accelerate's wrapper is an Optimizer too, but only the one inside has hooks."""
        found = [thing for thing in self._shared.values() if isinstance(thing, torch.optim.Optimizer)]
        return [getattr(optimizer, "optimizer", optimizer) for optimizer in found]

    def state(self) -> State:
        """Collective."""
        tensors, shared = self._flatten()
        own = {"random": _random_state(), "objects": {name: _get(thing) for name, thing in self._per_rank.items()}}
        ranks = self._ranks.each(lambda: json.dumps(trees.to_json(own, "per_rank", trees.inline)).encode())
        updated = {_identity(tensor) for tensor in self._updated_by_optimizers()}
        self.only_optimizers_change_it = True
        pieces: list[Piece] = []
        volatile: list[Piece] = []
        for name, tensor in tensors.items():
            piece = Piece(name, tensor.contiguous())
            if _identity(tensor) in updated:
                pieces.append(piece)
            elif tensor.nbytes > _MAX_VOLATILE_BYTES:
                pieces.append(piece)
                self.only_optimizers_change_it = False
            else:
                volatile.append(self._as_on_rank_0(piece))
        return State(pieces, {"shared": shared, "ranks": [json.loads(text) for text in ranks]}, volatile)

    def _as_on_rank_0(self, piece: Piece) -> Piece:
        """Batch norm's statistics differ between ranks until DDP's next forward pass sends rank 0's to all."""
        if self._ranks.count == 1:
            return piece
        copy = piece.tensor.clone()
        self._ranks.broadcast(copy.reshape(-1).view(torch.uint8), 0)
        return Piece(piece.name, copy)

    def to_fill(self, saved: Saved) -> State:
        """A module's own tensors are filled in place. The rest, like a new optimizer's, may not exist yet."""
        names = set(saved.extra["shared"]) if isinstance(saved.extra, dict) and "shared" in saved.extra else set()
        if names != set(self._shared):
            raise InputError(
                f"The checkpoint of step {saved.step} holds {sorted(names)}, but this loop registers "
                f"{sorted(self._shared)}. Register the same state, or start a run under another name."
            )
        live = self._flatten(modules_only=True)[0]
        self._loaded = {}
        for name, info in saved.tensors.items():
            tensor, dtype = live.get(name), getattr(torch, info.dtype)
            fits = tensor is not None and (tensor.shape, tensor.dtype) == (info.shape, dtype) and tensor.is_contiguous()
            self._loaded[name] = live[name] if fits else torch.empty(info.shape, dtype=dtype, device="cpu")
        return State([Piece(name, tensor) for name, tensor in self._loaded.items()])

    def load(self, restored: Restored, warn: Callable[[str], None]) -> Callable[[], None]:
        """Returns what sets the random generators, for the moment when the next step begins."""
        for name, thing in self._shared.items():
            _set(name, thing, trees.from_json(restored.extra["shared"][name], self._loaded.__getitem__))
        self._loaded = {}
        ranks = restored.extra["ranks"]
        if len(ranks) != self._ranks.count:
            if self._ranks.rank == 0:
                warn(f"The checkpoint has {len(ranks)} ranks, not {self._ranks.count}, so per-rank state starts anew.")
            return lambda: None
        own = trees.from_json(ranks[self._ranks.rank], trees.from_inline)
        for name in self._per_rank.keys() & own["objects"].keys():
            _set(name, self._per_rank[name], own["objects"][name])
        return lambda: _set_random_state(own["random"])

    def _flatten(self, modules_only: bool = False) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
        tensors: dict[str, torch.Tensor] = {}
        names: dict[object, str] = {}  # Tied weights are stored once.

        def keep(path: str, tensor: torch.Tensor) -> str:
            _refuse_sharded(path, tensor)
            name = names.setdefault(_identity(tensor), path if path not in tensors else f"{path}#{len(tensors)}")
            tensors.setdefault(name, tensor.detach())
            return name

        chosen = {
            name: thing
            for name, thing in self._shared.items()
            if isinstance(thing, torch.nn.Module) or not modules_only
        }
        return tensors, {name: trees.to_json(_get(thing), name, keep) for name, thing in chosen.items()}

    def _updated_by_optimizers(self) -> list[torch.Tensor]:
        values = [
            value
            for optimizer in self.optimizers
            for group in optimizer.param_groups
            for parameter in group["params"]
            for value in (parameter, *optimizer.state.get(parameter, {}).values())
        ]
        return [value for value in values if isinstance(value, torch.Tensor)]


def _checked(name: str, thing: Any) -> Any:
    """Without DDP's and torch.compile's wrappers, whose prefixes would tie a checkpoint to how it was run."""
    while attribute := _WRAPPERS.get(type(thing).__name__):
        thing = getattr(thing, attribute)
    _refuse_sharded(name, thing)
    if not isinstance(thing, torch.Generator | dict) and not hasattr(thing, "load_state_dict"):
        raise InputError(
            f"Cannot checkpoint {name}, a {type(thing).__name__}. Register an object with state_dict() and "
            "load_state_dict(), a torch.Generator, or a dict that holds your values."
        )
    return thing


def _refuse_sharded(name: str, thing: object) -> None:
    if any(kind.__name__ in _SHARDED for kind in type(thing).__mro__):
        raise InputError(
            f"{name} is sharded, and Loop is for replicated state. Save it to $ORCH_CHECKPOINT_DIR instead."
        )


def _identity(tensor: torch.Tensor) -> object:
    return (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())


def _frozen_base(thing: Any) -> set[str]:
    """What a PEFT model reloads from its base, and so need not save."""
    if not hasattr(thing, "peft_config"):
        return set()
    frozen = tuple(name for name, weight in thing.named_parameters(remove_duplicate=False) if not weight.requires_grad)
    inside = tuple(f"{name}." for name in frozen)  # A quantized weight's scales.
    return {key for key in thing.state_dict() if f"{key}.".startswith(inside)}


def _get(thing: Any) -> Any:
    if isinstance(thing, dict):
        return thing
    if isinstance(thing, torch.Generator):
        return thing.get_state()
    frozen = _frozen_base(thing)
    return {key: value for key, value in thing.state_dict().items() if key not in frozen}


def _set(name: str, thing: Any, state: Any) -> None:
    try:
        if isinstance(thing, dict):
            thing.update(state)
        elif isinstance(thing, torch.Generator):
            thing.set_state(state)
        elif isinstance(thing, torch.nn.Module):
            _set_module(thing, state)
        else:
            thing.load_state_dict(state)
    except (RuntimeError, ValueError, KeyError) as error:
        raise OrchError(f"The checkpoint does not fit {name}. Undo the change, or use another name. {error}") from error


def _set_module(module: torch.nn.Module, state: dict[str, Any]) -> None:
    result = module.load_state_dict(state, strict=False)
    if odd := sorted((set(result.missing_keys) - _frozen_base(module)) | set(result.unexpected_keys)):
        raise ValueError(f"Only one of them has {', '.join(odd[:3])}.")


def _random_state() -> dict[str, Any]:
    state = {"python": random.getstate(), "numpy": np.random.get_state(), "torch": torch.get_rng_state()}
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        state["cuda"] = torch.cuda.get_rng_state()
    return state


def _set_random_state(state: dict[str, Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if "cuda" in state and torch.cuda.is_available():
        torch.cuda.set_rng_state(state["cuda"])
