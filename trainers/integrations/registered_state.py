"""Turns the objects that a user registered with a Loop into the checkpoint engine's state, and back."""

import json
import random
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import numpy as np
import torch

from orchestrator.messages.errors import InputError, OrchError
from trainers.checkpoint.state import Piece, RestoredState, SavedState, State
from trainers.integrations import state_json
from trainers.runtime.ranks import Ranks

_SHARDED_CLASSES = ("DeepSpeedEngine", "FullyShardedDataParallel", "FSDPModule", "ZeroRedundancyOptimizer", "DTensor")
# Only small tensors, such as a module's buffers, are cloned at each save. An EMA or a frozen model would be too large.
_MAX_VOLATILE_BYTES = 100_000
# This maps each wrapper class to the attribute that holds the wrapped module.
_WRAPPERS = {"DistributedDataParallel": "module", "DataParallel": "module", "OptimizedModule": "_orig_mod"}


class HasStateDict(Protocol):
    def state_dict(self) -> Mapping[str, Any]: ...
    def load_state_dict(self, state: Any, /) -> object: ...


Stateful = HasStateDict | torch.Generator | dict[str, Any]


class RegisteredState:
    """Holds a Loop's objects.

    The `shared` objects are the same on every rank. The `per_rank` objects and the random generators differ between
    ranks.
    """

    def __init__(self, shared: Mapping[str, Stateful], per_rank: Mapping[str, Stateful]) -> None:
        self._shared = {name: _unwrap_and_check(name, stateful) for name, stateful in shared.items()}
        self._per_rank = {name: _unwrap_and_check(name, stateful) for name, stateful in per_rank.items()}
        self._ranks = Ranks()
        self._loaded: dict[str, torch.Tensor] = {}
        # `state` sets this to whether its tensors change only in an optimizer's step, so that a save can copy them
        # while the next forward pass runs. Tensors that are marked as volatile are copied at once, and do not count.
        self.only_optimizers_change_it = False

    @property
    def optimizers(self) -> list[torch.optim.Optimizer]:
        """Returns the optimizers without Accelerate's wrapper, which is an Optimizer too but has no hooks."""
        optimizers = [stateful for stateful in self._shared.values() if isinstance(stateful, torch.optim.Optimizer)]
        return [getattr(optimizer, "optimizer", optimizer) for optimizer in optimizers]

    def state(self) -> State:
        """Returns the state to save. Every rank must call this together."""
        tensors, shared = self._flatten()
        own_state = {
            "random": _random_state(),
            "objects": {name: _get_state(stateful) for name, stateful in self._per_rank.items()},
        }
        ranks = self._ranks.run_on_all(
            lambda: json.dumps(state_json.to_json(own_state, "per_rank", state_json.to_inline)).encode()
        )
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
        """Returns the piece with rank 0's values.

        Batch norm's statistics differ between ranks until DDP's next forward pass sends rank 0's to all.
        """
        if self._ranks.count == 1:
            return piece
        copy = piece.tensor.clone()
        self._ranks.broadcast(copy.reshape(-1).view(torch.uint8), 0)
        return Piece(piece.name, copy)

    def state_to_fill(self, saved: SavedState) -> State:
        """Returns the tensors for a restore to fill.

        A module's own tensors are filled in place. The others, such as a new optimizer's, may not exist yet, and are
        allocated.
        """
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

    def load(self, restored: RestoredState, warn: Callable[[str], None]) -> Callable[[], None]:
        """Loads restored state into the objects.

        Returns a function that sets the random generators before the next step.
        """
        for name, stateful in self._shared.items():
            _set_state(name, stateful, state_json.from_json(restored.extra["shared"][name], self._loaded.__getitem__))
        self._loaded = {}
        ranks = restored.extra["ranks"]
        if len(ranks) != self._ranks.count:
            if self._ranks.rank == 0:
                warn(f"The checkpoint has {len(ranks)} ranks, not {self._ranks.count}, so per-rank state starts anew.")
            return lambda: None
        own_state = state_json.from_json(ranks[self._ranks.rank], state_json.from_inline)
        for name in self._per_rank.keys() & own_state["objects"].keys():
            _set_state(name, self._per_rank[name], own_state["objects"][name])
        return lambda: _set_random_state(own_state["random"])

    def _flatten(self, modules_only: bool = False) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
        """Returns the shared objects' tensors by name, and their state as JSON that refers to those names."""
        tensors: dict[str, torch.Tensor] = {}
        names: dict[object, str] = {}  # Tied weights are stored once.

        def collect(path: str, tensor: torch.Tensor) -> str:
            _refuse_sharded(path, tensor)
            name = names.setdefault(_identity(tensor), path if path not in tensors else f"{path}#{len(tensors)}")
            tensors.setdefault(name, tensor.detach())
            return name

        included = {
            name: stateful
            for name, stateful in self._shared.items()
            if isinstance(stateful, torch.nn.Module) or not modules_only
        }
        return tensors, {
            name: state_json.to_json(_get_state(stateful), name, collect) for name, stateful in included.items()
        }

    def _updated_by_optimizers(self) -> list[torch.Tensor]:
        values = [
            value
            for optimizer in self.optimizers
            for group in optimizer.param_groups
            for parameter in group["params"]
            for value in (parameter, *optimizer.state.get(parameter, {}).values())
        ]
        return [value for value in values if isinstance(value, torch.Tensor)]


def _unwrap_and_check(name: str, stateful: Any) -> Any:
    """Returns the object without DDP's and torch.compile's wrappers, and raises if it cannot be saved.

    The wrappers' key prefixes would tie a checkpoint to how the model was run.
    """
    while attribute := _WRAPPERS.get(type(stateful).__name__):
        stateful = getattr(stateful, attribute)
    _refuse_sharded(name, stateful)
    if not isinstance(stateful, torch.Generator | dict) and not hasattr(stateful, "load_state_dict"):
        raise InputError(
            f"Cannot checkpoint {name}, a {type(stateful).__name__}. Register an object with state_dict() and "
            "load_state_dict(), a torch.Generator, or a dict that holds your values."
        )
    return stateful


def _refuse_sharded(name: str, stateful: object) -> None:
    if any(kind.__name__ in _SHARDED_CLASSES for kind in type(stateful).__mro__):
        raise InputError(
            f"{name} is sharded, and Loop is for replicated state. Save it to $ORCH_CHECKPOINT_DIR instead."
        )


def _identity(tensor: torch.Tensor) -> object:
    return (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())


def _frozen_base_keys(stateful: Any) -> set[str]:
    """Returns the keys that a PEFT model reloads from its base model, and so need not save."""
    if not hasattr(stateful, "peft_config"):
        return set()
    frozen = tuple(
        name for name, weight in stateful.named_parameters(remove_duplicate=False) if not weight.requires_grad
    )
    prefixes = tuple(f"{name}." for name in frozen)  # The prefixes also match a quantized weight's scales.
    return {key for key in stateful.state_dict() if f"{key}.".startswith(prefixes)}


def _get_state(stateful: Any) -> Any:
    if isinstance(stateful, dict):
        return stateful
    if isinstance(stateful, torch.Generator):
        return stateful.get_state()
    frozen = _frozen_base_keys(stateful)
    return {key: value for key, value in stateful.state_dict().items() if key not in frozen}


def _set_state(name: str, stateful: Any, state: Any) -> None:
    try:
        if isinstance(stateful, dict):
            stateful.update(state)
        elif isinstance(stateful, torch.Generator):
            stateful.set_state(state)
        elif isinstance(stateful, torch.nn.Module):
            _set_module_state(stateful, state)
        else:
            stateful.load_state_dict(state)
    except (RuntimeError, ValueError, KeyError) as error:
        raise OrchError(f"The checkpoint does not fit {name}. Undo the change, or use another name. {error}") from error


def _set_module_state(module: torch.nn.Module, state: dict[str, Any]) -> None:
    result = module.load_state_dict(state, strict=False)
    if mismatched := sorted((set(result.missing_keys) - _frozen_base_keys(module)) | set(result.unexpected_keys)):
        raise ValueError(f"Only one of them has {', '.join(mismatched[:3])}.")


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
