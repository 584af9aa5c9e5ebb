"""Rules that span several keys of a recipe.

They read the raw settings, so that their findings join the report even when a value is malformed.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from orchestrator.recipe.training import OBJECTIVES, SFT, Objective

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
        for section in ("start", "eval", "extend_context"):
            if get(section):
                yield (section,), f"{section} is for the built-in trainer, and not for a command. Leave it out."
    else:
        if not get("model"):
            yield ("model",), "model is missing. Give a hub id or a folder, or a command of your own."
        for dotted in ("setup", "compute.hours"):
            if get(dotted):
                yield tuple(dotted.split(".")), f"{dotted} applies only to a recipe with a command."
        for key in ("workdir", "requirements"):
            if get(key) and ".py" not in str(get("grpo.reward")):
                yield (key,), f"{key} applies only to a recipe with a command or a reward function."
    if (get("data") or not get("command")) and not (get("data.path") or get("data.mix")):
        yield ("data",), "data.path is missing. Give a file, a folder, an s3:// address or a hub id."
    # An unknown objective has an error of its own, and the keys that go with it cannot be judged.
    if objective := OBJECTIVES.get(str(get("objective") or SFT.name).strip().lower()):
        if isinstance(get("data"), Mapping):
            yield from _check_sources(get("data"), objective)
        yield from _check_objective(get, objective)
    if get("eval") and not (get("eval.path") or get("eval.tasks")):
        yield ("eval",), "eval needs eval.path, a file of prompts, or eval.tasks."
    yield from _check_length(get)
    if get("train.warmup_steps") is not None and get("train.warmup_ratio") is not None:
        yield ("train", "warmup_ratio"), "train.warmup_steps and train.warmup_ratio exclude each other. Keep one."
    if get("train.early_stop") and get("command"):
        yield ("train", "early_stop"), "train.early_stop is for the built-in trainer. A command decides when it ends."
    elif get("train.early_stop") and not _holds_rows_out(get("data")):
        yield ("train", "early_stop"), "train.early_stop needs held-out rows. Set data.eval_fraction or data.eval_path."
    if str(get("compute.market")).lower() == "deadline" and not get("limits.deadline"):
        yield ("compute", "market"), "compute.market: deadline needs limits.deadline, like 36h."
    if _flag(get("train.offload")) and str(get("train.zero_stage")) == "0":
        yield ("train", "offload"), "train.offload needs train.zero_stage 2 or 3."
    if _flag(get("train.activation_offload")) and _flag(get("train.activation_checkpointing")) is False:
        yield ("train", "activation_offload"), "train.activation_offload needs train.activation_checkpointing."


def _check_objective(get: Callable[[str], Any], objective: Objective) -> Iterator[Problem]:
    """Checks the keys that an objective needs or rules out. `get` returns a dotted key's value."""
    for dotted in dict.fromkeys(key for other in OBJECTIVES.values() for key in other.recipe_keys):
        if get(dotted) and dotted not in objective.recipe_keys:
            names = (f"`objective: {name}`" for name, other in OBJECTIVES.items() if dotted in other.recipe_keys)
            yield tuple(dotted.split(".")), f"{dotted} applies only with {' or '.join(names)}."
    if get("dpo.simpo_gamma") and str(get("dpo.loss")).lower() != "simpo":
        yield ("dpo", "simpo_gamma"), "dpo.simpo_gamma applies only with dpo.loss: simpo."
    if objective.has_reward and not get("grpo.reward"):
        yield ("grpo",), "grpo.reward is missing. Give exact, contains, number, or a function like rewards.py:score."
    if "distill" in objective.recipe_keys and not get("distill.teacher"):
        yield ("distill",), "distill.teacher is missing. Give a hub id, a folder or run:NAME."
    if objective.rows == "labelled" and str(get("train.batch_size")) == "1":
        yield ("train", "batch_size"), "train.batch_size must be 2 or more, since KTO compares a batch's rows."
    if _flag(get("data.pack")) and not objective.packs:
        yield ("data", "pack"), f"data.pack does not go with `objective: {objective.name}`. Leave it out."
    unfit_for_sampling = {
        "zero_stage": str(get("train.zero_stage")) == "3",
        "context_parallel": str(get("train.context_parallel") or 1) != "1",
        "precision": str(get("train.precision")).lower() == "fp8",
    }
    for key in (key for key, is_set in unfit_for_sampling.items() if is_set and objective.samples_answers):
        why = "each GPU samples by itself, from a whole model in 16 bits or 4"
        yield ("train", key), f"train.{key}: {get(f'train.{key}')} does not go with {objective.name}, since {why}."


def _flag(value: object) -> bool | None:
    """Returns what a raw value of a boolean key means, or None if it is unset or no boolean."""
    text = str(value).lower()
    return True if text in ("true", "yes", "on", "1") else False if text in ("false", "no", "off", "0") else None


def is_auto(steps: object) -> bool:
    """Returns whether a raw value of `train.steps` means `auto`."""
    return str(steps).strip().lower() == "auto"


def _check_length(get: Callable[[str], Any]) -> Iterator[Problem]:
    """Checks the keys that say how long a run is, and how its rate comes down. `get` returns a dotted key's value."""
    steps, is_wsd = get("train.steps"), str(get("train.schedule")).strip().lower() == "wsd"
    lengths = [key for key in ("steps", "epochs", "tokens") if get(f"train.{key}") and not is_auto(get(f"train.{key}"))]
    if len(lengths) > 1:
        yield ("train", lengths[1]), f"train.{lengths[0]} and train.{lengths[1]} exclude each other. Keep one."
    if is_auto(steps) and get("command"):
        yield ("train", "steps"), "train.steps: auto is for the built-in trainer. A command decides when it ends."
    elif is_auto(steps) and not is_wsd:
        yield ("train", "schedule"), "train.steps: auto needs train.schedule: wsd, since its length is not known ahead."
    if is_auto(steps) and not (get("limits.budget_usd") or get("limits.deadline")):
        yield ("train", "steps"), "train.steps: auto needs limits.budget_usd, limits.deadline or both."
    if is_auto(steps) and get("train.warmup_ratio") is not None:
        advice = "Set train.warmup_steps, or leave it to be derived."
        yield ("train", "warmup_ratio"), f"train.warmup_ratio needs a length, which train.steps: auto lacks. {advice}"
    for key in ("cooldown", "cooldown_ratio"):
        if get(f"train.{key}") and not is_wsd:
            yield ("train", key), f"train.{key} applies only with train.schedule: wsd."
    match get("train.cooldown"):
        case [*_, [_, last]] if str(last) != str(steps):
            yield ("train", "cooldown"), f"train.cooldown ends at step {last}. Make that train.steps, or leave it out."


def _holds_rows_out(data: Any) -> bool:
    if not isinstance(data, Mapping):
        return False
    entries = data["mix"] if isinstance(data.get("mix"), list) else []
    has_fraction = str(data.get("eval_fraction") or "").strip("0.") != ""
    return has_fraction or any(isinstance(source, Mapping) and source.get("eval_path") for source in (data, *entries))


def _check_sources(data: Mapping[str, Any], objective: Objective) -> Iterator[Problem]:
    entries = data["mix"] if isinstance(data.get("mix"), list) else []
    if entries and data.get("path"):
        yield ("data", "mix"), "data.path and data.mix exclude each other. Make the path an entry of the mix."
    for key in ("prompt", "completion", "rejected", "text", "subset", "split", "revision") if entries else ():
        if data.get(key) and (key, data[key]) != ("split", "train"):
            yield ("data", key), f"data.{key} describes one source. Move it into an entry of data.mix."
    sections: list[tuple[KeyPath, Any]] = [(("data", "mix", index), entry) for index, entry in enumerate(entries)]
    for path, source in [(("data",), data), *sections]:
        lacks_answer = isinstance(source, Mapping) and source.get("prompt") and not source.get("completion")
        if lacks_answer and not objective.samples_answers:
            yield path, "data.prompt and data.completion go together. Name both columns."
        if isinstance(source, Mapping) and source.get("eval_split") and not source.get("eval_path"):
            yield path, "data.eval_split needs data.eval_path, which may be the same as the path."
