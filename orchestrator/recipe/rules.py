"""Rules that span several keys of a recipe.

They read the raw settings, so that their findings join the report even when a value is malformed.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from orchestrator.recipe.training import OBJECTIVES, SFT

KeyPath = tuple[str | int, ...]
Problem = tuple[KeyPath, str]


def cross_check(settings: Mapping[str, Any]) -> Iterator[Problem]:
    """Yields the key and the message of each rule that the settings break."""

    def get(dotted: str) -> Any:
        value: Any = settings
        for key in dotted.split("."):
            value = value.get(key) if isinstance(value, Mapping) else None
        return value

    if get("command"):
        if get("method"):
            yield ("method",), "method and command exclude each other. Keep one."
        if get("objective") and str(get("objective")).lower() != SFT.name:
            yield ("objective",), "objective is for the built-in trainer, and a command has its own. Leave it out."
        for section in ("start", "eval"):
            if get(section):
                yield (section,), f"{section} is for the built-in trainer, and not for a command. Leave it out."
    else:
        if not get("model"):
            yield ("model",), "model is missing. Give a hub id or a folder, or a command of your own."
        for dotted in ("workdir", "setup", "requirements", "compute.hours"):
            if get(dotted):
                yield tuple(dotted.split(".")), f"{dotted} applies only to a recipe with a command."
    if (get("data") or not get("command")) and not (get("data.path") or get("data.mix")):
        yield ("data",), "data.path is missing. Give a file, a folder, an s3:// address or a hub id."
    if isinstance(get("data"), Mapping):
        yield from _check_sources(get("data"))
    for dotted in dict.fromkeys(key for objective in OBJECTIVES.values() for key in objective.recipe_keys):
        names = [name for name, objective in OBJECTIVES.items() if dotted in objective.recipe_keys]
        if get(dotted) and str(get("objective") or SFT.name).lower() not in names:
            choices = " or ".join(f"`objective: {name}`" for name in names)
            yield tuple(dotted.split(".")), f"{dotted} applies only with {choices}."
    if get("eval") and not (get("eval.path") or get("eval.tasks")):
        yield ("eval",), "eval needs eval.path, a file of prompts, or eval.tasks."
    if get("train.steps") and get("train.epochs"):
        yield ("train", "epochs"), "train.steps and train.epochs exclude each other. Keep one."
    if get("train.warmup_steps") is not None and get("train.warmup_ratio") is not None:
        yield ("train", "warmup_ratio"), "train.warmup_steps and train.warmup_ratio exclude each other. Keep one."
    if get("train.early_stop") and get("command"):
        yield ("train", "early_stop"), "train.early_stop is for the built-in trainer. A command decides when it ends."
    elif get("train.early_stop") and not _holds_rows_out(get("data")):
        yield ("train", "early_stop"), "train.early_stop needs held-out rows. Set data.eval_fraction or data.eval_path."
    if str(get("compute.market")).lower() == "deadline" and not get("limits.deadline"):
        yield ("compute", "market"), "compute.market: deadline needs limits.deadline, like 36h."
    if str(get("train.offload")).lower() in ("true", "yes", "on") and str(get("train.zero_stage")) == "0":
        yield ("train", "offload"), "train.offload needs train.zero_stage 2 or 3."


def _holds_rows_out(data: Any) -> bool:
    if not isinstance(data, Mapping):
        return False
    entries = data["mix"] if isinstance(data.get("mix"), list) else []
    has_fraction = str(data.get("eval_fraction") or "").strip("0.") != ""
    return has_fraction or any(isinstance(source, Mapping) and source.get("eval_path") for source in (data, *entries))


def _check_sources(data: Mapping[str, Any]) -> Iterator[Problem]:
    entries = data["mix"] if isinstance(data.get("mix"), list) else []
    if entries and data.get("path"):
        yield ("data", "mix"), "data.path and data.mix exclude each other. Make the path an entry of the mix."
    for key in ("prompt", "completion", "rejected", "text", "subset", "split", "revision") if entries else ():
        if data.get(key) and (key, data[key]) != ("split", "train"):
            yield ("data", key), f"data.{key} describes one source. Move it into an entry of data.mix."
    sections: list[tuple[KeyPath, Any]] = [(("data", "mix", index), entry) for index, entry in enumerate(entries)]
    for path, source in [(("data",), data), *sections]:
        if isinstance(source, Mapping) and source.get("prompt") and not source.get("completion"):
            yield path, "data.prompt and data.completion go together. Name both columns."
        if isinstance(source, Mapping) and source.get("eval_split") and not source.get("eval_path"):
            yield path, "data.eval_split needs data.eval_path, which may be the same as the path."
