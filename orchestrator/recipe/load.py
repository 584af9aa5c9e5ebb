"""Load a recipe from its file and `--set` options, reporting every mistake at once."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import yaml
from pydantic import ValidationError

from orchestrator.messages.errors import InputError
from orchestrator.messages.units import list_some
from orchestrator.recipe import document
from orchestrator.recipe.document import Document
from orchestrator.recipe.keys import SECTIONS
from orchestrator.recipe.messages import explain
from orchestrator.recipe.objective_settings import spell_out_rewards
from orchestrator.recipe.rules import KeyPath, cross_check, is_auto
from orchestrator.recipe.schema import MAX_EVAL_NEW_TOKENS, Recipe
from orchestrator.recipe.secrets import misplaced_secrets, withhold
from orchestrator.recipe.training import DPO
from orchestrator.recipe.values import MAX_NAME_LENGTH, RUN_PREFIX
from orchestrator.text.cleaning import redact_secrets

_MAX_REPORTED = 30
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_DATA_FILE = re.compile(
    r".*\.(jsonl?|ndjson|jsonlines|csv|tsv|tab|parquet|arrow|feather|xls[xm]|te?xt|md|rst|gz|zstd?|jinja2?|j2)",
    re.IGNORECASE,
)
# The user chooses the keys of these mappings, which may hold dots.
_FREE_MAPPINGS: tuple[KeyPath, ...] = (
    ("env",),
    ("sweep", "parameters"),
    ("compute", "kubernetes", "node_selector"),
    ("compute", "kubernetes", "volumes"),
)
_SOURCE_PATH_KEYS = ("path", "eval_path", "image_folder")
# These settings hold a local path, a URL or an id on the hub.
_LOCATIONS: tuple[KeyPath, ...] = (
    *(("model",), ("tokenizer",), ("start", "adapter"), ("eval", "path"), ("eval", "image_folder")),
    *(("distill", key) for key in ("teacher", "adapter", "tokenizer")),
    *(("data", key) for key in (*_SOURCE_PATH_KEYS, "chat_template")),
)
# These settings are never an id on the hub.
_FOLDERS: tuple[KeyPath, ...] = (("workdir",), ("checkpoint", "store"))
# In each section, these keys exclude each other, so `--set` of one unsets the others.
_EXCLUSIVE_KEYS = (
    ("train", "steps", "epochs", "tokens"),
    ("train", "warmup_steps", "warmup_ratio"),
    ("data", "path", "mix"),
)
_EXCLUDED_BY = {(section, key): set(keys) - {key} for section, *keys in _EXCLUSIVE_KEYS for key in keys}


def load_recipe(path: str | os.PathLike[str], sets: Sequence[str] = ()) -> Recipe:
    """Loads a recipe from its file, and applies `sets`, which are the values of `--set`.

    Local paths come back absolute, so anything else under `model` or `data.path` is remote. Secrets come back as
    references to variables of this process, as `recipe/secrets.py` explains.
    """
    file = Path(path)
    doc = document.read(file)
    if not isinstance(doc.value, dict):
        raise InputError(f"{file}:1: a recipe is a mapping of settings, like `model: ...`. `orch init` writes one.")
    if tool := detect_other_tool(doc.value):
        raise InputError(
            f"{file} is a file for {tool}. Make a recipe of it: orch init recipe.yaml --import {shlex.quote(str(file))}"
        )
    if doc.value.get("name") is None:
        doc.value["name"] = name_for(file)
    return withhold(_build(doc, str(file), file.resolve().parent, sets))


def parse_recipe(text: str, source: str, folder: Path) -> Recipe:
    """Parses a recipe's text as if it were a file in `folder`. `source` names it in messages."""
    return _build(document.parse(text, source), source, folder, ())


def name_for(file: Path) -> str:
    """Returns the default name of the run for a recipe's file."""
    return re.sub(r"[^A-Za-z0-9_-]+", "-", file.stem).strip("-_")[:MAX_NAME_LENGTH] or "run"


def override(recipe: Recipe, sets: Sequence[str]) -> Recipe:
    """Returns the recipe with `key.path=value` settings applied."""
    settings = Document(recipe.model_dump(mode="json", exclude_defaults=True))
    return withhold(_build(settings, recipe.name, None, sets), stored=recipe)


def dump_recipe(recipe: Recipe) -> str:
    settings = recipe.model_dump(mode="json", exclude_defaults=True)
    return yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)


def _build(doc: Document, source: str, folder: Path | None, sets: Sequence[str]) -> Recipe:
    """Applies `sets` and validates the recipe.

    Raises one InputError that lists every mistake. `folder` is that of the recipe's file, and is None for a recipe that
    was loaded earlier.
    """
    report = [(line, f"{source}:{line}: {text}") for line, text in doc.problems]
    set_paths: list[KeyPath] = []
    _expand_mix_entries(doc.value.get("data"))
    for setting in sets:
        try:
            set_paths.append(_apply(doc.value, setting))
        except InputError as error:
            report.append((0, str(error)))
    settings = _without_nulls(doc.value)
    if not settings.get("command"):
        settings.setdefault("method", "lora")
    elif folder:
        settings.setdefault("workdir", ".")
    if is_auto(_value_at(settings, ("train", "steps"))):
        settings["train"].setdefault("schedule", "wsd")
    _expand_mix_entries(settings.get("data"))
    _resolve_paths(settings, folder, set_paths)
    _resolve_reward_files(settings, folder, set_paths)

    problems = list(cross_check(settings))
    problems += [problem for problem in misplaced_secrets(settings) if folder or problem[0] in set_paths]
    try:
        recipe = Recipe.model_validate(settings)
    except ValidationError as error:
        problems += explain(error, settings)
    for path, text in problems:
        if any(
            path[: len(other)] == other or (other[: len(path)] == path and path not in doc.lines) for other in set_paths
        ):
            report.append((0, f"--set: {text}"))
        else:
            line = next((doc.lines[path[:n]] for n in range(len(path), -1, -1) if path[:n] in doc.lines), 0)
            report.append((line, f"{source}:{line}: {text}" if line else f"{source}: {text}"))
    if report:
        raise InputError(list_some([redact_secrets(text) for _, text in sorted(report)], _MAX_REPORTED, "\n"))
    if folder and recipe.eval.path:
        return recipe.changed(
            "eval", **{key: value for key, value in eval_defaults(recipe).items() if key not in settings["eval"]}
        )
    return recipe


def eval_defaults(recipe: Recipe) -> dict[str, object]:
    """Returns the settings of `eval` that judge a run's answers as its training did, if it samples them."""
    if not (recipe.new_tokens and recipe.data):
        return {}
    settings: dict[str, object] = {
        "max_new_tokens": min(recipe.new_tokens, MAX_EVAL_NEW_TOKENS),
        "metric": next(iter(recipe.grpo.metrics), None),
    }
    settings |= {"prompt": recipe.data.prompt, "completion": recipe.data.completion}
    return {key: value for key, value in settings.items() if value}


def _apply(settings: dict[str, Any], setting: str) -> KeyPath:
    """Applies one `--set` to the settings in place, and returns the path of its key."""
    dotted, equals, text = setting.partition("=")
    keys = dotted.strip().split(".")
    if not equals or not all(keys) or len(keys) > document.MAX_DEPTH:
        raise InputError(f"--set {setting:.80}: write key.path=value, like train.steps=100.")
    for free in _FREE_MAPPINGS:
        if tuple(keys[: len(free)]) == free and len(keys) > len(free):
            keys[len(free) :] = [".".join(keys[len(free) :])]
    section, path = settings, list[str | int](keys)
    if keys[:2] == ["data", "mix"] and len(keys) > 2:
        entries = settings["data"].get("mix") if isinstance(settings.get("data"), dict) else None
        by_number = {str(index): entry for index, entry in enumerate(entries if isinstance(entries, list) else [])}
        if len(keys) != 4 or not isinstance(by_number.get(keys[2]), dict):
            raise InputError(f"--set {setting:.80}: name an entry of data.mix from 0, like data.mix.0.weight=2.")
        section, path[2], keys = by_number[keys[2]], int(keys[2]), keys[3:]
    for key in keys[:-1]:
        if not isinstance(section.get(key), dict):
            section[key] = {}
        section = section[key]
    # Only lists, mappings and null are YAML here, so that a path or a command needs no second quoting.
    # A name has no default to go back to, so it is always text.
    is_yaml = keys != ["name"] and (text.lstrip().startswith(("[", "{")) or text in ("", "null"))
    section[keys[-1]] = document.parse(text, f"--set {dotted}").value if is_yaml else text
    for other in _EXCLUDED_BY.get((keys[0], keys[-1]), ()) if section[keys[-1]] is not None else ():
        # `steps: auto` goes together with epochs or tokens, which then limit it.
        if not (is_auto(section.get("steps")) and "steps" in (other, keys[-1])):
            section.pop(other, None)
    return tuple(path)


def _without_nulls(settings: dict[str, Any]) -> dict[str, Any]:
    """Drops the keys that have no value, so that they take their defaults."""
    return {
        key: _without_nulls(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if value is not None
    }


def _expand_mix_entries(data: Any) -> None:
    """Rewrites, in place, each entry of `data.mix` that is only a path as a mapping."""
    if isinstance(data, dict) and isinstance(data.get("mix"), list):
        entries = ({"path": entry} if isinstance(entry, str) else entry for entry in data["mix"])
        data["mix"] = [_without_nulls(entry) if isinstance(entry, dict) else entry for entry in entries]


def _value_at(settings: Any, path: KeyPath) -> Any:
    for key in path:
        settings = settings[key] if isinstance(key, int) else settings.get(key) if isinstance(settings, dict) else None
    return settings


def _resolve_paths(settings: dict[str, Any], folder: Path | None, set_paths: list[KeyPath]) -> None:
    """Makes local paths absolute, in place.

    A path in the file is relative to the file. A path from `--set` is looked for first in the current folder.
    """
    entries = range(len(mix)) if isinstance(mix := _value_at(settings, ("data", "mix")), list) else ()
    for path in (
        *_LOCATIONS,
        *(("data", "mix", index, key) for index in entries for key in _SOURCE_PATH_KEYS),
        *_FOLDERS,
    ):
        section, value = _value_at(settings, path[:-1]), _value_at(settings, path)
        if not isinstance(value, str) or not value or "://" in value or "\0" in value or value.startswith(RUN_PREFIX):
            continue
        is_from_set = path in set_paths or (len(path) > 2 and path[:2] in set_paths)
        paths = _possible_paths(value, folder, is_from_set=is_from_set)
        existing = next(filter(os.path.exists, paths), None)
        if paths and (existing or path in _FOLDERS or path[-1] == "image_folder" or not _may_be_hub_id(value)):
            section[path[-1]] = existing or paths[0]


def _resolve_reward_files(settings: dict[str, Any], folder: Path | None, set_paths: list[KeyPath]) -> None:
    """Spells `grpo.reward` out and makes the paths of its functions absolute, in place."""
    if not (value := _value_at(settings, ("grpo", "reward"))):
        return
    settings["grpo"]["reward"] = entries = spell_out_rewards(value)
    for entry in (entry for entry in entries if isinstance(entry, dict)):
        file, _, function = str(entry.get("reward")).strip().rpartition(":")
        is_from_set = ("grpo", "reward") in set_paths or ("grpo",) in set_paths
        if file.strip().endswith(".py") and (paths := _possible_paths(file.strip(), folder, is_from_set=is_from_set)):
            entry["reward"] = f"{next(filter(os.path.exists, paths), paths[0])}:{function}"


def _possible_paths(value: str, folder: Path | None, *, is_from_set: bool) -> list[str]:
    bases = [base for base in (Path.cwd() if is_from_set else None, folder) if base]
    return [os.path.abspath(base / os.path.expanduser(value)) for base in bases]


def absolute_location(value: str) -> str:
    """Returns a location that was typed on the command line as a recipe would hold it, with a local path absolute."""
    path = os.path.abspath(os.path.expanduser(value))
    return value if "://" in value or (_may_be_hub_id(value) and not os.path.exists(path)) else path


def _may_be_hub_id(value: str) -> bool:
    return bool(_HUB_ID.fullmatch(value)) and not _DATA_FILE.fullmatch(value)


def read_stored(settings: dict[str, Any]) -> tuple[Recipe, tuple[str, ...]]:
    """Reads a stored recipe, which a later orch may have written.

    Only a user's YAML is read strictly. Returns the recipe as far as this version understands it, and the keys that
    were left out.
    """
    if isinstance(train := settings.get("train"), dict):
        # A run from before fused kernels existed must go on without them, to keep its results bit for bit.
        settings = settings | {"train": {"fused_kernels": False} | train}
    if settings.get("objective") != DPO.name:  # Earlier versions stored a `dpo.beta` with every run.
        settings = {key: value for key, value in settings.items() if key != "dpo"}
    try:
        return Recipe.model_validate(settings), ()
    except ValidationError as error:
        problems = error.errors()
        if any(problem["loc"][:1] == ("name",) for problem in problems):
            raise
    unknown = {
        tuple(map(str, problem["loc"][: 2 if problem["loc"][0] in SECTIONS and problem["type"] != "missing" else 1]))
        for problem in problems
    }
    known = {
        key: {name: setting for name, setting in value.items() if (key, name) not in unknown}
        if key in SECTIONS
        else value
        for key, value in settings.items()
        if (key,) not in unknown and value is not None
    }
    recipe, more = read_stored(known)  # A section may now lack a key that it needs.
    return recipe, (*sorted(map(".".join, unknown)), *more)


Tool = Literal["axolotl", "LLaMA-Factory", "SkyPilot"]


def detect_other_tool(settings: Mapping[str, Any]) -> Tool | None:
    """Returns the other tool whose config file this is, or None.

    It takes two of that tool's keys to decide, since a single one may be a mistake in a recipe.
    """
    if settings.keys() & {"model", "command", "data"}:
        return None
    if "base_model" in settings and settings.keys() & {"datasets", "pretraining_dataset"}:
        return "axolotl"
    if "model_name_or_path" in settings and settings.keys() & {"stage", "finetuning_type", "template"}:
        return "LLaMA-Factory"
    return "SkyPilot" if "run" in settings and settings.keys() & {"resources", "envs", "setup", "num_nodes"} else None
