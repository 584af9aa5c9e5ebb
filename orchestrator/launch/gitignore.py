"""Decides which files git ignores. It asks git where it can, and otherwise reads git's ignore files itself."""

import os
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from pathspec import GitIgnoreSpec

from orchestrator.text.decoding import read_text

_MAX_RULES_BYTES = 10_000_000
_GIT_TIMEOUT_S = 30
# A git hook sets these variables, which would point git at another repository.
_REPOSITORY_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR")

# Each set of rules comes with the folder that it is relative to. A later set overrides an earlier one.
Rules = Sequence[tuple[Path, GitIgnoreSpec]]


def ignored_by_git(folder: Path, names: Sequence[str]) -> set[str] | None:
    """Returns the entries of a folder that git ignores, or None outside a repository or if git cannot tell."""
    if not _repository_of(folder):
        return None
    # The `./` keeps git from reading a leading colon as pathspec magic.
    paths = b"".join(b"./" + os.fsencode(name) + b"\0" for name in names)
    output = _git(folder, "check-ignore", "--stdin", "-z", stdin=paths)
    return None if output is None else {os.fsdecode(path).removeprefix("./") for path in output.split(b"\0") if path}


def is_ignored_by_git(path: Path) -> bool:
    return bool(ignored_by_git(path.parent, [path.name]))


def outer_rules(folder: Path) -> Rules:
    """Returns the repository's rules from above the folder, without those that would ignore the folder itself."""
    if not (top := _repository_of(folder)):
        return []
    configured = os.fsdecode(_git(folder, "config", "--path", "core.excludesFile") or b"").strip()
    default_excludes = Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "git/ignore")
    files = [(top, Path(configured or default_excludes)), (top, top / ".git/info/exclude")]
    files += [(above, above / ".gitignore") for above in reversed(folder.parents) if above.is_relative_to(top)]
    rules = []
    for base, file in files:
        if os.path.isfile(file):
            folder_path = f"{folder.relative_to(base).as_posix()}/"
            patterns = read_rules(file).patterns
            rules.append(
                (
                    base,
                    GitIgnoreSpec(
                        [pattern for pattern in patterns if base == folder or not pattern.match_file(folder_path)]
                    ),
                )
            )
    return rules


def read_rules(file: Path) -> GitIgnoreSpec:
    text = read_text(file, "a list of files to ignore", _MAX_RULES_BYTES, windows=True)
    return GitIgnoreSpec.from_lines(filter(_is_pattern, text.splitlines()))


def is_ignored_by_rules(path: Path, rules: Rules) -> bool | None:
    """Returns whether the rules ignore the path, or None if no rule matches it."""
    verdicts = (spec.check_file(_path_for_matching(path, base)).include for base, spec in reversed(rules))
    return next((ignores for ignores in verdicts if ignores is not None), None)


def is_included_by_name(path: Path, rules: Rules) -> bool:
    """Returns whether a `!` line gives the path's exact name. A wildcard must not let a secret through by accident."""
    for base, spec in reversed(rules):
        if (match := spec.check_file(_path_for_matching(path, base))).index is not None:
            line = str(getattr(spec.patterns[match.index], "pattern", ""))
            return not match.include and line.strip().rstrip("/").lstrip("!").rpartition("/")[2] == path.name
    return False


def _path_for_matching(path: Path, base: Path) -> str:
    """Returns the path as patterns are matched against it: relative to `base`, and with a slash after a folder."""
    return path.relative_to(base).as_posix() + "/" * path.is_dir()


def _is_pattern(line: str) -> bool:
    """Returns whether a line is well-formed. Git skips a malformed line, whereas pathspec raises an error."""
    try:
        GitIgnoreSpec.from_lines([line])
    except ValueError:
        return False
    return True


def _repository_of(folder: Path) -> Path | None:
    return next((ancestor for ancestor in (folder, *folder.parents) if os.path.exists(ancestor / ".git")), None)


def _git(folder: Path, *arguments: str, stdin: bytes = b"") -> bytes | None:
    """Returns git's output, or None if git is missing or refuses the repository."""
    env = {name: value for name, value in os.environ.items() if name not in _REPOSITORY_VARIABLES}
    command = ["git", "-c", "core.fsmonitor=", *arguments]
    with suppress(OSError, subprocess.TimeoutExpired):
        result = subprocess.run(command, cwd=folder, env=env, input=stdin, capture_output=True, timeout=_GIT_TIMEOUT_S)
        if result.returncode in (0, 1):  # Status 1 means that nothing was found.
            return result.stdout
    return None
