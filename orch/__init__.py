"""All that users import. Each name loads on first use, so `import orch` is quick and needs no torch."""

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
# Each of these names has its module, and the library that must be installed for it.
_WITH_TORCH = {
    "Loop": ("trainers.integrations.loop", "torch"),
    "OrchCallback": ("trainers.integrations.callback", "transformers"),
    "read_tensors": ("trainers.checkpoint.reader", "torch"),
}


def _load(name: str) -> object:
    if name in _WITHOUT_TORCH:
        return getattr(importlib.import_module(_WITHOUT_TORCH[name]), name)
    if name not in _WITH_TORCH:
        raise AttributeError(f"module 'orch' has no attribute {name!r}")
    module, needs = _WITH_TORCH[name]
    require_extra("train", needs, f"orch.{name}")
    found = importlib.util.find_spec("trainers")
    if found and not (found.origin and Path(found.origin).with_name("integrations").exists()):
        where = found.origin or next(iter(found.submodule_search_locations or ()), "")
        raise InputError(
            f"Your own `trainers` ({where}) hides orch's package of that name. Rename it to use orch.{name}."
        )
    return getattr(importlib.import_module(module), name)


if not TYPE_CHECKING:  # So that a type checker still reports a misspelt name.
    __getattr__ = _load
