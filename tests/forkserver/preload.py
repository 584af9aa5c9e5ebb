"""Lists what each kind of fork server imports before it forks."""

import importlib
import pkgutil

from tests.s3 import share_service_models

_COMMAND_LINE = (
    *("orchestrator.cli.", "orchestrator.cleanup.", "orchestrator.launch.", "orchestrator.results."),
    *("orchestrator.supervisor.", "orchestrator.storage.s3", "rich.live", "rich.status", "rich.table", "tokenizers"),
)
_TRAINING = (
    *("trainers.train.loop", "trainers.export.run_folders"),
    *("transformers.models.llama.modeling_llama", "peft.tuners.lora.bnb"),
)
_DISTRIBUTED = (*_TRAINING, "deepspeed", "deepspeed.runtime.zero.muon.muon_optimizer")

# The hook asks for one of these groups by name.
GROUPS = {"cli": _COMMAND_LINE, "training": _TRAINING, "distributed": _DISTRIBUTED}


def preload(group):
    """Imports a group's modules. A name that ends in a dot stands for every module of that package."""
    for name in GROUPS[group]:
        module = importlib.import_module(name.removesuffix("."))
        for child in pkgutil.iter_modules(module.__path__, name) if name.endswith(".") else ():
            if not child.name.endswith("__main__"):
                importlib.import_module(child.name)
    _build_validators(importlib.import_module("pydantic").BaseModel)
    share_service_models()
    importlib.import_module("botocore.session").Session().get_service_model("s3")


def _build_validators(model):
    """Records build theirs on first use, which every fork would otherwise repeat."""
    for subclass in model.__subclasses__():
        if subclass.__module__.startswith(("orchestrator.", "trainers.")):
            subclass.model_rebuild()
        _build_validators(subclass)
