"""Which files a model has, and which of them a worker needs, wherever the model is stored."""

import re
from collections.abc import Iterable
from pathlib import Path

from orchestrator.files import locations
from orchestrator.messages.errors import InputError
from orchestrator.recipe.schema import Recipe

_SAFETENSORS = re.compile(r"(?!adapter_|consolidated)[^/]+\.safetensors")


_PICKLED = re.compile(r"pytorch_model[^/]*\.bin")


_SMALL_FILE_SUFFIXES = (".json", ".jinja", ".model", ".txt", ".tiktoken")


def model_file_names(model: str, revision: str | None) -> list[str]:
    return locations.open_location(model, revision).file_names()


def model_file(model: str, revision: str | None, filename: str) -> Path | None:
    """Returns the file's path on this computer, after any download, or None if the model has no such file."""
    location = locations.open_location(model, revision)
    return location.file(filename).fetch() if location.has_file(filename) else None


def weight_file_names(names: list[str]) -> list[str]:
    """Returns a model's safetensors files, or its pickled weights if it has none. An adapter's files do not count."""
    return sorted(filter(_SAFETENSORS.fullmatch, names)) or sorted(filter(_PICKLED.fullmatch, names))


def small_file_names(names: Iterable[str]) -> list[str]:
    """Returns the names of a model's configuration, its tokenizer and similar files."""
    return [name for name in names if name.endswith(_SMALL_FILE_SUFFIXES) and "/" not in name]


def needed_file_names(model: str, weights: bool) -> list[str]:
    """Returns the files that a worker needs, without optimizer states, checkpoints or second copies of the weights."""
    names = sorted(model_file_names(model, None))
    small = [name for name in small_file_names(names) if weights or ".index." not in name]
    return small + (weight_file_names(names) if weights else [])


def needed_paths(folder: Path, weights: bool) -> list[Path]:
    """Returns the paths of the files that a worker needs of a model on this computer."""
    return [folder / name for name in needed_file_names(str(folder), weights)]


def check_weights(recipe: Recipe) -> None:
    """Raises an error unless a worker could download the model's weights. Nothing is downloaded."""
    if not recipe.model or recipe.training.from_scratch:
        return
    location = locations.open_location(recipe.model, recipe.revision)
    weights = [location.file(name) for name in weight_file_names(location.file_names())]
    if not weights:
        raise InputError(
            f"{recipe.model} holds no weights (model.safetensors). Name a model that has them, "
            "or use `method: pretrain` to start from random ones."
        )
    if not all(file.is_cached() for file in weights):
        weights[0].check_access()
