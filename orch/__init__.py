"""The public API of orch. Each name is loaded on first use, so `import orch` is quick and needs no torch."""

import importlib
import importlib.util
from pathlib import Path
from typing import TYPE_CHECKING

from orchestrator import __version__
from orchestrator.messages.errors import InputError, OrchError, OrchWarning, require_extra

if TYPE_CHECKING:
    from orch.api import cancel, launch, plan, resume, status
    from orchestrator.checkpoints.catalog import list_checkpoints
    from orchestrator.storage.open import open_store
    from trainers.checkpoint.reader import read_tensors
    from trainers.integrations.callback import OrchCallback
    from trainers.integrations.loop import Loop

__all__ = [
    "InputError",
    "Loop",
    "OrchCallback",
    "OrchError",
    "OrchWarning",
    "__version__",
    "cancel",
    "launch",
    "list_checkpoints",
    "open_store",
    "plan",
    "read_tensors",
    "resume",
    "status",
]

_WITHOUT_TORCH = {
    **dict.fromkeys(("cancel", "launch", "plan", "resume", "status"), "orch.api"),
    "list_checkpoints": "orchestrator.checkpoints.catalog",
    "open_store": "orchestrator.storage.open",
}
# Each name maps to its module, and to the library that must be installed for that module.
_WITH_TORCH = {
    "Loop": ("trainers.integrations.loop", "torch"),
    "OrchCallback": ("trainers.integrations.callback", "transformers"),
    "read_tensors": ("trainers.checkpoint.reader", "torch"),
}


def _load(name: str) -> object:
    """Imports a public name. This is the module's `__getattr__`."""
    if name in _WITHOUT_TORCH:
        return getattr(importlib.import_module(_WITHOUT_TORCH[name]), name)
    if name not in _WITH_TORCH:
        raise AttributeError(f"module 'orch' has no attribute {name!r}")
    module, library = _WITH_TORCH[name]
    require_extra("train", library, f"orch.{name}")
    trainers_spec = importlib.util.find_spec("trainers")
    if trainers_spec and not (trainers_spec.origin and Path(trainers_spec.origin).with_name("integrations").exists()):
        where = trainers_spec.origin or next(iter(trainers_spec.submodule_search_locations or ()), "")
        raise InputError(
            f"Your own `trainers` ({where}) hides orch's package of that name. Rename it to use orch.{name}."
        )
    return getattr(importlib.import_module(module), name)


if not TYPE_CHECKING:  # Type checkers must not see `__getattr__`, or they would accept a misspelt name.
    __getattr__ = _load
