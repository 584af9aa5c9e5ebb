"""Chooses the files of a folder that are sent to the machine, and names those that are left out for holding secrets."""

import glob
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from pathspec import GitIgnoreSpec

from orchestrator.launch import gitignore
from orchestrator.messages.errors import InputError
from orchestrator.messages.units import list_some, size
from orchestrator.recipe.schema import Recipe
from orchestrator.runs.records.layout import SUMMARIES, UPLOADS
from orchestrator.text import key_files

MAX_BYTES = 1_000_000_000
MAX_FILES = 20_000
# These files override git's rules, and the second overrides the first.
_ORCH_IGNORE_FILES = (".skyignore", ".orchignore")
_NEVER_NEEDED = [".git", ".hg", "__pycache__/", ".*_cache/", ".ipynb_checkpoints/", ".DS_Store", "orch-runs/"]
_NEVER_NEEDED_RULES = GitIgnoreSpec.from_lines(_NEVER_NEEDED)
_MAX_NAMED_LARGEST, _MAX_NAMED_KEY_FILES = 8, 100  # Messages list at most this many paths.
_IMPORT_LINE = re.compile(r"^[ \t]*(?:from|import) (.*)", re.MULTILINE)
# These two match the last and the first part of a quoted path.
_LAST_PATH_PART = re.compile(r"""["'/]([^"'/\n]++)(?=["'])""")
_FIRST_PATH_PART = re.compile(r"""["'](?:\./)?([^"'/\n]++)(?=["'/])""")
_WORD = re.compile(r"[^\s\"'`=;&|<>()]+")


@dataclass
class Selection:
    """The files of a folder to upload, and those that stay behind although nothing ignores them."""

    folder: Path
    files: list[Path] = field(default_factory=list)
    key_files: list[Path] = field(default_factory=list)
    # This maps each ordinary file that holds a secret to the secret's line number.
    with_secret: dict[Path, int] = field(default_factory=dict)
    ignored_targets: list[Path] = field(default_factory=list)  # These are links to files or folders that git ignores.

    def notes(self, advice: str = "") -> list[str]:
        """Returns a warning that names the files which are left out, if there are any."""

        def name(path: Path) -> str:
            return path.relative_to(self.folder).as_posix()

        names = [
            *map(name, self.key_files),
            *(f"{name(path)} (line {line})" for path, line in self.with_secret.items()),
        ]
        names += [f"{name(path)} (a link to what git ignores)" for path in self.ignored_targets]
        listed = list_some(names, _MAX_NAMED_KEY_FILES)
        text = f"Not uploaded from {self.folder}, since they may hold secrets: {listed}. {advice}"
        return [text.rstrip()] if names else []

    def admits(self, path: Path, known_secrets: list[str]) -> bool:
        """Returns whether the file is free of secrets. If it is not, it is recorded as left out."""
        if key_files.is_key_file(path):
            self.key_files.append(path)
        elif line := key_files.line_with_secret(path, known_secrets):
            self.with_secret[path] = line
        else:
            return True
        return False


def select_for_command(recipe: Recipe) -> tuple[list[Path], list[str]]:
    """Returns the files to upload from the recipe's `workdir`, and warnings.

    Raises InputError if the job seems to need a file that would be left out.
    """
    folder = Path(recipe.workdir or ".")
    selection, scripts = select(folder), f"{recipe.setup or ''}\n{recipe.command or ''}"
    named = [Path(os.path.normpath(folder / word)) for word in (*_WORD.findall(scripts), recipe.requirements or ".")]
    mentions = _Mentions.in_code(selection.files if selection.with_secret else ())
    for path, line in selection.with_secret.items():
        if _is_named(path, folder, named) or mentions.cover(path, folder):
            raise InputError(
                f"{path}:{line} holds a secret, and the job seems to need that file. Have it read the secret from a "
                f"variable that `secrets` names. If it is no secret, add the line `!{path.name}` to "
                f"{folder / '.orchignore'}. If the job can do without the file, add `{path.name}`."
            )
    for path in named:
        is_script = path.suffix == ".py" and path.is_relative_to(folder) and os.path.isfile(path)
        if is_script and path not in selection.files and gitignore.is_ignored_by_git(path):
            outermost = next(
                part
                for part in (*reversed(path.parents), path)
                if folder in part.parents and gitignore.is_ignored_by_git(part)
            )
            raise InputError(
                f"The job needs {path}, which git ignores, so it would not be uploaded. "
                f"Add the line `!{outermost.relative_to(folder).as_posix()}` to {folder / '.orchignore'}."
            )
    return selection.files, selection.notes("To send one all the same, add `!` and its name to .orchignore.")


def _is_named(path: Path, folder: Path, named: Sequence[Path]) -> bool:
    """Returns whether the command names the file, a folder that holds it, or a pattern that matches either."""
    places = [place for place in (path, *path.parents) if place != folder and place.is_relative_to(folder)]
    patterns = [glob.escape(str(folder)) + str(word).removeprefix(str(folder)) for word in named if "*" in str(word)]
    # Any word of the command may be a module's name, after `python -m`.
    modules = [folder / f"{word.name.replace('.', '/')}.py" for word in named]
    return path in modules or any(place in named or any(map(place.match, patterns)) for place in places)


@dataclass
class _Mentions:
    """The names that the uploaded Python code mentions: words in its imports, and both ends of its quoted paths."""

    modules: set[str] = field(default_factory=set)
    files: set[str] = field(default_factory=set)
    folders: set[str] = field(default_factory=set)

    @classmethod
    def in_code(cls, paths: Sequence[Path]) -> "_Mentions":
        mentions = cls()
        for path in paths:
            if path.suffix == ".py" and path.stat().st_size <= key_files.MAX_READ_BYTES:
                code = path.read_text(encoding="utf-8", errors="replace")
                mentions.modules.update(re.findall(r"\w+", " ".join(_IMPORT_LINE.findall(code))))
                mentions.files.update(_LAST_PATH_PART.findall(code))
                mentions.folders.update(_FIRST_PATH_PART.findall(code))
        return mentions

    def cover(self, path: Path, workdir: Path) -> bool:
        """Returns whether the code imports the file, or quotes its name or, for a data file, its folder's name."""
        if path.suffix == ".py":
            return (path.parent.name if path.stem == "__init__" else path.stem) in self.modules
        is_data = path.parent != workdir and path.suffix not in (".yaml", ".yml")
        # The patterns stop at an apostrophe, so the names are cut there too.
        file, folder = path.name.rpartition("'")[2], path.parent.name.partition("'")[0]
        return file in self.files or (is_data and folder in self.folders)


def without_key_files(folder: Path, files: Sequence[Path]) -> tuple[list[Path], list[str]]:
    """Returns the model's files that may be uploaded, and warnings. Its config and index files are always kept."""
    selection, known_secrets = Selection(folder), key_files.known_secrets()
    kept = [
        path
        for path in files
        if path.name.endswith(("config.json", "index.json")) or selection.admits(path, known_secrets)
    ]
    return kept, selection.notes()


def select(folder: Path) -> Selection:
    """Chooses every file that is not ignored, sorted. Links are followed, and environments and stores are left out."""
    if not folder.is_dir():
        raise InputError(f"workdir {folder} is not a folder. Set workdir to the folder that holds your script.")
    walk, real_folder = _Walk(folder), folder.resolve()
    # Git would ignore everything in a folder that it ignores, but the user has named this one.
    asks_git = os.path.exists(real_folder / ".git") or not gitignore.is_ignored_by_git(real_folder)
    sizes: dict[Path, int] = {}
    try:
        for path in walk.files(folder, _Scope(real_folder, gitignore.outer_rules(real_folder), asks_git=asks_git)):
            sizes[path] = path.stat().st_size
            if len(sizes) > MAX_FILES:
                raise InputError(_too_many_message(folder, list(sizes)))
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}. {_advice(folder)}") from error
    if sum(sizes.values()) > MAX_BYTES:
        raise InputError(_too_large_message(folder, sizes))
    return replace(walk.selection, files=sorted(sizes))


@dataclass(frozen=True)
class _Scope:
    """The rules that hold in one folder of the walk."""

    # This is the folder's path as the rules see it: it starts with the workdir's real path, but links below that are
    # not resolved.
    place: Path
    git_rules: gitignore.Rules
    orch_rules: gitignore.Rules = ()
    asks_git: bool = True
    is_linked: bool = False
    ancestors: frozenset[Path] = frozenset()

    def with_files_of(self, folder: Path) -> "_Scope":
        """Returns the scope with the rules of the folder's own ignore files added."""

        def read(*names: str) -> gitignore.Rules:
            return [(self.place, gitignore.read_rules(folder / name)) for name in names if (folder / name).is_file()]

        return replace(
            self,
            git_rules=[*self.git_rules, *read(".gitignore")],
            orch_rules=[*self.orch_rules, *read(*_ORCH_IGNORE_FILES)],
            ancestors=self.ancestors | {folder.resolve()},
        )

    def ignores(self, name: str, by_git: set[str] | None) -> bool:
        """Returns whether an entry is ignored.

        `by_git` holds the entries that git ignores, or None if git was not asked.
        """
        place = self.place / name
        for rules in (self.orch_rules, [(self.place, _NEVER_NEEDED_RULES)]):
            if (is_ignored := gitignore.is_ignored_by_rules(place, rules)) is not None:
                return is_ignored
        # Git does not follow links, so it knows nothing of the rules on the way to a linked folder.
        by_rules = (by_git is None or self.is_linked) and gitignore.is_ignored_by_rules(place, self.git_rules)
        return bool(by_rules) or name in (by_git or ())


class _Walk:
    """A walk through a workdir, which records in `selection` the files that it leaves out."""

    def __init__(self, folder: Path) -> None:
        self.selection, self._known_secrets = Selection(folder), key_files.known_secrets()

    def files(self, folder: Path, scope: _Scope) -> Iterator[Path]:
        scope, names = scope.with_files_of(folder), sorted(os.listdir(folder))
        by_git = gitignore.ignored_by_git(folder.resolve(), names) if scope.asks_git else None
        for name in names:
            path, place = folder / name, scope.place / name
            if scope.ignores(name, by_git) or not self._is_walked(path, scope):
                continue
            is_included = gitignore.is_included_by_name(place, scope.orch_rules)
            if path.is_symlink() and not is_included and self._leads_to_ignored(path, scope):
                self.selection.ignored_targets.append(path)
            elif path.is_file():
                if is_included or self.selection.admits(path, self._known_secrets):
                    _check_sendable(path)
                    yield path
            elif not is_included and any(map(key_files.is_key_folder, (path, path.resolve()))):
                self.selection.key_files.append(path)
            else:
                # Git would ignore everything in an ignored folder that .orchignore has asked for.
                is_ignored = name in (by_git or ()) or (path.is_symlink() and self._leads_to_ignored(path, scope))
                asks_git, is_linked = scope.asks_git and not is_ignored, scope.is_linked or path.is_symlink()
                yield from self.files(path, replace(scope, place=place, asks_git=asks_git, is_linked=is_linked))

    @staticmethod
    def _is_walked(path: Path, scope: _Scope) -> bool:
        if not path.is_dir():
            return path.is_file()
        return path.resolve() not in scope.ancestors and not _is_environment_or_store(path)

    @staticmethod
    def _leads_to_ignored(link: Path, scope: _Scope) -> bool:
        return scope.asks_git and gitignore.is_ignored_by_git(link.resolve())


def _is_environment_or_store(folder: Path) -> bool:
    return any((folder / marker).exists() for marker in ("pyvenv.cfg", "conda-meta", SUMMARIES, UPLOADS))


def _check_sendable(path: Path) -> None:
    if not os.access(path, os.R_OK):
        raise PermissionError(0, "permission denied", str(path))
    if "\\" in path.name or not path.name.isprintable():
        raise InputError(f"The name of {str(path)!r} cannot be stored. Rename the file, or list it in .orchignore.")


def _too_large_message(folder: Path, sizes: dict[Path, int]) -> str:
    largest = Counter(sizes).most_common(_MAX_NAMED_LARGEST)
    lines = "".join(f"  {size(n_bytes):>9}  {path.relative_to(folder)}\n" for path, n_bytes in largest)
    total = size(sum(sizes.values()))
    return (
        f"workdir {folder} holds {total}, over the limit of {size(MAX_BYTES)}. The largest:\n{lines}{_advice(folder)}"
    )


def _too_many_message(folder: Path, files: list[Path]) -> str:
    fullest = Counter(path.relative_to(folder).parts[0] for path in files).most_common(_MAX_NAMED_LARGEST)
    lines = "".join(f"  {count:>9,}  {name}\n" for name, count in fullest)
    return f"workdir {folder} holds over {MAX_FILES:,} files, the limit. The fullest so far:\n{lines}{_advice(folder)}"


def _advice(folder: Path) -> str:
    return f"List what the command does not need in {folder / '.orchignore'}, and download large data in `setup`."
