"""Choose the files of a `command`'s folder that are sent to the machine."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from pathspec import GitIgnoreSpec

from orchestrator.errors import InputError
from orchestrator.runs.records.layout import SUMMARIES, UPLOADS
from orchestrator.text.decoding import read_text
from orchestrator.units import size

MAX_BYTES = 1_000_000_000
MAX_FILES = 20_000
IGNORE_FILES = (".gitignore", ".skyignore", ".orchignore")  # A later one overrides an earlier one.
_NEVER_NEEDED = [".git", ".hg", "__pycache__/", ".*_cache/", ".ipynb_checkpoints/", ".DS_Store", "orch-runs/"]
_MAY_HOLD_SECRETS = [".env", ".env.*", ".netrc", ".aws/", ".ssh/"]
_NAMED = 8
_MAX_RULES_BYTES = 10_000_000

_Rules = Sequence[tuple[Path, GitIgnoreSpec]]  # Each with the folder that it is relative to, weakest first.


def files_to_upload(folder: Path) -> list[Path]:
    """Every file that is not ignored, in order. Links are followed; environments and stores stay behind."""
    if not folder.is_dir():
        raise InputError(f"workdir {folder} is not a folder. Set workdir to the folder that holds your script.")
    rules = [(folder, GitIgnoreSpec.from_lines(_NEVER_NEEDED + _MAY_HOLD_SECRETS))]
    sizes: dict[Path, int] = {}
    try:
        for path in _walk(folder, rules, frozenset()):
            sizes[path] = path.stat().st_size
            if len(sizes) > MAX_FILES:
                raise InputError(_too_many(folder, list(sizes)))
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}. {_advice(folder)}") from error
    if sum(sizes.values()) > MAX_BYTES:
        raise InputError(_too_large(folder, sizes))
    return sorted(sizes)


def _walk(folder: Path, rules: _Rules, ancestors: frozenset[Path]) -> Iterator[Path]:
    rules = [*rules, *((folder, _read_rules(folder / name)) for name in IGNORE_FILES if (folder / name).is_file())]
    ancestors |= {folder.resolve()}
    for path in sorted(folder.iterdir()):
        if _ignored(path, rules):
            continue
        if path.is_file():
            _check_sendable(path)
            yield path
        elif path.is_dir() and path.resolve() not in ancestors and not _is_environment_or_store(path):
            yield from _walk(path, rules, ancestors)


def _read_rules(file: Path) -> GitIgnoreSpec:
    text = read_text(file, "a list of files to ignore", _MAX_RULES_BYTES, windows=True)
    return GitIgnoreSpec.from_lines(filter(_is_pattern, text.splitlines()))


def _is_pattern(line: str) -> bool:
    """Git passes over a malformed line, where pathspec raises."""
    try:
        GitIgnoreSpec.from_lines([line])
    except ValueError:
        return False
    return True


def _ignored(path: Path, rules: _Rules) -> bool:
    slash = "/" if path.is_dir() else ""
    verdicts = (spec.check_file(path.relative_to(base).as_posix() + slash).include for base, spec in reversed(rules))
    return next((verdict for verdict in verdicts if verdict is not None), False)


def _is_environment_or_store(folder: Path) -> bool:
    return any((folder / sign).exists() for sign in ("pyvenv.cfg", "conda-meta", SUMMARIES, UPLOADS))


def _check_sendable(path: Path) -> None:
    if not os.access(path, os.R_OK):
        raise PermissionError(0, "permission denied", str(path))
    if "\\" in path.name or not path.name.isprintable():
        raise InputError(f"The name of {str(path)!r} cannot be stored. Rename the file, or list it in .orchignore.")


def _too_large(folder: Path, sizes: dict[Path, int]) -> str:
    largest = Counter(sizes).most_common(_NAMED)
    lines = "".join(f"  {size(n_bytes):>9}  {path.relative_to(folder)}\n" for path, n_bytes in largest)
    total = size(sum(sizes.values()))
    return (
        f"workdir {folder} holds {total}, over the limit of {size(MAX_BYTES)}. The largest:\n{lines}{_advice(folder)}"
    )


def _too_many(folder: Path, files: list[Path]) -> str:
    fullest = Counter(path.relative_to(folder).parts[0] for path in files).most_common(_NAMED)
    lines = "".join(f"  {count:>9,}  {name}\n" for name, count in fullest)
    return f"workdir {folder} holds over {MAX_FILES:,} files, the limit. The fullest so far:\n{lines}{_advice(folder)}"


def _advice(folder: Path) -> str:
    return f"List what the command does not need in {folder / '.orchignore'}, and download large data in `setup`."
