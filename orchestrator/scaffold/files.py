"""Write a new recipe and the files that go beside it, without overwriting anything."""

import json
import os
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

from orchestrator.messages.errors import InputError
from orchestrator.scaffold.json_schema import recipe_schema
from orchestrator.system.cache import replacing

SCHEMA_FILE = "orch.schema.json"


def check_does_not_exist(path: Path) -> None:
    if os.path.lexists(path):
        raise InputError(f"{path} already exists, and is left as it is. Name a new file: orch init FILE.yaml ...")


def write_recipe(path: Path, text: str, extra_files: Mapping[str, bytes]) -> list[Path]:
    """Writes the recipe, its extra files and the schema.

    Returns the paths that are new, with the recipe first. An extra file may exist already if it has the same content,
    and an existing schema is always kept.
    """
    check_does_not_exist(path)
    files = {path.with_name(name): content for name, content in extra_files.items()}
    for file, content in files.items():
        if not (file.is_file() and file.read_bytes() == content) and os.path.lexists(file):
            raise InputError(f"This recipe comes with its own {file.name}, but {file} exists. Use another folder.")
    files[path.with_name(SCHEMA_FILE)] = (json.dumps(recipe_schema(), indent=1) + "\n").encode()
    files = {file: content for file, content in files.items() if not os.path.lexists(file)}
    files[path] = f"# yaml-language-server: $schema={SCHEMA_FILE}\n{text}".encode(errors="surrogateescape")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _write_all(files)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Nothing was written.") from error
    return list(reversed(files))


def _write_all(files: Mapping[Path, bytes]) -> None:
    """Writes all files under temporary names, and then renames them in order, so the last file appears last."""
    with ExitStack() as renames:
        for file, content in reversed(list(files.items())):
            renames.enter_context(replacing(file)).write_bytes(content)
