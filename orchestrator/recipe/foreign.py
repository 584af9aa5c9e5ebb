"""Tell another tool's file from a recipe."""

from collections.abc import Mapping
from typing import Any, Literal

Tool = Literal["axolotl", "LLaMA-Factory", "SkyPilot"]


def tool_of(settings: Mapping[str, Any]) -> Tool | None:
    """By two of its keys, since one may be a slip in a recipe."""
    if settings.keys() & {"model", "command", "data"}:
        return None
    if "base_model" in settings and settings.keys() & {"datasets", "pretraining_dataset"}:
        return "axolotl"
    if "model_name_or_path" in settings and settings.keys() & {"stage", "finetuning_type", "template"}:
        return "LLaMA-Factory"
    return "SkyPilot" if "run" in settings and settings.keys() & {"resources", "envs", "setup", "num_nodes"} else None
